"""y = z (1 + erf(z / sqrt 2)) / 2, where z = x + bias. x is [rows, width]."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def kernel(X, BIAS, Y, count, width, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    z = tl.load(X + at, mask=inside).to(tl.float32) + tl.load(BIAS + at % width).to(tl.float32)
    tl.store(Y + at, 0.5 * z * (1 + tl.erf(z * 0.7071067811865476)), mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), BLOCK),)](x, bias.contiguous(), y, x.numel(), x.shape[1], BLOCK)
        return y
