"""An exclusive count of the tokens that are not 0. A program walks one row in blocks."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(TOKENS, Y, length, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * length
    carry = tl.zeros((), tl.int32)
    for start in range(0, length, BLOCK):
        steps = start + tl.arange(0, BLOCK)
        inside = steps < length
        real = tl.load(TOKENS + first + steps, mask=inside, other=0) != 0
        tl.store(Y + first + steps, tl.where(real, carry + tl.cumsum(real.to(tl.int32)) - 1, -1), mask=inside)
        carry += tl.sum(real.to(tl.int32))


class ModelNew(torch.nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.contiguous()
        y = torch.empty_like(tokens)
        kernel[(len(y),)](tokens, y, y.shape[1], BLOCK)
        return y
