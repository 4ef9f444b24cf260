"""y = n w and dx = r (w dy - n mean(n w dy)), where n = r x and r = (mean x^2 + eps)^-1/2."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK_R = 32  # Rows that one program sums into the gradient of the weight.


@triton.jit
def forward_kernel(X, W, Y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    x = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(W + columns, mask=inside).to(tl.float32)
    tl.store(Y + at, x * tl.rsqrt(tl.sum(x * x) / width + 1e-6) * weight, mask=inside)


@triton.jit
def backward_kernel(X, W, DY, DX, DW, height, width, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr):
    part, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    weight = tl.load(W + columns, mask=inside, other=0.0).to(tl.float32)
    dweight = tl.zeros((BLOCK,), tl.float32)
    for row in range(part * BLOCK_R, tl.minimum(part * BLOCK_R + BLOCK_R, height)):
        x = tl.load(X + row * width + columns, mask=inside, other=0.0).to(tl.float32)
        dy = tl.load(DY + row * width + columns, mask=inside, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x) / width + 1e-6)
        normal, dnormal = x * scale, dy * weight
        dx = scale * (dnormal - normal * tl.sum(normal * dnormal) / width)
        tl.store(DX + row * width + columns, dx, mask=inside)
        dweight += dy * normal
    tl.store(DW + part * width + columns, dweight, mask=inside)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        y = torch.empty_like(x)
        forward_kernel[(len(x),)](x, weight, y, len(weight), triton.next_power_of_2(len(weight)), num_warps=8)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        height, width = x.shape
        dx, parts = torch.empty_like(x), x.new_empty(triton.cdiv(height, BLOCK_R), width, dtype=torch.float32)
        block = triton.next_power_of_2(width)
        backward_kernel[(len(parts),)](
            x, weight, dy.contiguous(), dx, parts, height, width, BLOCK_R, block, num_warps=8
        )
        return dx, parts.sum(0).to(weight.dtype)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return RmsNorm.apply(x, weight)
