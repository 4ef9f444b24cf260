"""sqrt(sum x^2) in two passes, because atomics would not repeat bit for bit."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def squares_kernel(X, PARTS, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(PARTS + tl.program_id(0), tl.sum(x * x))


@triton.jit
def root_kernel(PARTS, Y, count, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(PARTS + at, mask=at < count, other=0.0)
    tl.store(Y, tl.sqrt_rn(tl.sum(total)))


class ModelNew(torch.nn.Module):
    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        parts = gradient.new_empty(triton.cdiv(gradient.numel(), BLOCK), dtype=torch.float32)
        y = parts.new_empty(())
        squares_kernel[(len(parts),)](gradient.contiguous(), parts, gradient.numel(), BLOCK)
        root_kernel[(1,)](parts, y, len(parts), BLOCK)
        return y
