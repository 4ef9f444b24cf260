"""y = n w + b and dx = r (g - mean g - n mean(n g)), where g = w dy, n = r (x - mean x) and r = (var x + eps)^-1/2."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK_R = 32  # Rows that one program sums into the gradients of the weight and the bias.


@triton.jit
def normalise(X, inside, width):
    x = tl.load(X, mask=inside, other=0.0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    return centred * scale, scale


@triton.jit
def forward_kernel(X, W, B, Y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    normal, _ = normalise(X + at, inside, width)
    weight = tl.load(W + columns, mask=inside).to(tl.float32)
    tl.store(Y + at, normal * weight + tl.load(B + columns, mask=inside).to(tl.float32), mask=inside)


@triton.jit
def backward_kernel(X, W, DY, DX, DW, DB, height, width, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr):
    part, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    weight = tl.load(W + columns, mask=inside, other=0.0).to(tl.float32)
    dweight = tl.zeros((BLOCK,), tl.float32)
    dbias = tl.zeros((BLOCK,), tl.float32)
    for row in range(part * BLOCK_R, tl.minimum(part * BLOCK_R + BLOCK_R, height)):
        normal, scale = normalise(X + row * width + columns, inside, width)
        dy = tl.load(DY + row * width + columns, mask=inside, other=0.0).to(tl.float32)
        dnormal = dy * weight
        dx = scale * (dnormal - tl.sum(dnormal) / width - normal * tl.sum(normal * dnormal) / width)
        tl.store(DX + row * width + columns, dx, mask=inside)
        dweight += dy * normal
        dbias += dy
    tl.store(DW + part * width + columns, dweight, mask=inside)
    tl.store(DB + part * width + columns, dbias, mask=inside)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        y, width = torch.empty_like(x), len(weight)
        forward_kernel[(len(x),)](x, weight, bias.contiguous(), y, width, triton.next_power_of_2(width), num_warps=8)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        height, width = x.shape
        dx, block = torch.empty_like(x), triton.next_power_of_2(width)
        dw, db = (x.new_empty(triton.cdiv(height, BLOCK_R), width, dtype=torch.float32) for _ in range(2))
        backward_kernel[(len(dw),)](x, weight, dy.contiguous(), dx, dw, db, height, width, BLOCK_R, block, num_warps=8)
        return dx, dw.sum(0).to(x.dtype), db.sum(0).to(x.dtype)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return LayerNorm.apply(x, weight, bias)
