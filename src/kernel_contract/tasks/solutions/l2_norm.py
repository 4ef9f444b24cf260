"""y = r x and dx = r (dy - y sum(y dy)), where r = (sum x^2 + eps)^-1/2. Rows are short, so a program takes several."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK_R = 16


@triton.jit
def tile(height, width, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.arange(0, BLOCK)
    return rows * width + columns, (rows < height) & (columns < width)


@triton.jit
def forward_kernel(X, Y, height, width, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr):
    at, inside = tile(height, width, BLOCK_R, BLOCK)
    x = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(Y + at, x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None], mask=inside)


@triton.jit
def backward_kernel(X, DY, DX, height, width, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr):
    at, inside = tile(height, width, BLOCK_R, BLOCK)
    x = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
    dy = tl.load(DY + at, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    y = x * scale
    tl.store(DX + at, scale * (dy - y * tl.sum(y * dy, 1)[:, None]), mask=inside)


class L2Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y, height, width = torch.empty_like(x), x.shape[0] * x.shape[1], x.shape[2]
        forward_kernel[(triton.cdiv(height, BLOCK_R),)](x, y, height, width, BLOCK_R, triton.next_power_of_2(width))
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        dx, height, width = torch.empty_like(x), x.shape[0] * x.shape[1], x.shape[2]
        block = triton.next_power_of_2(width)
        backward_kernel[(triton.cdiv(height, BLOCK_R),)](x, dy.contiguous(), dx, height, width, BLOCK_R, block)
        return dx


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return L2Norm.apply(x)
