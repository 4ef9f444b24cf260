"""y = exp(x - max x) / sum, and dx = y (dy - sum y dy). One program holds one row."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def forward_kernel(X, Y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    x = tl.load(X + at, mask=inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x))
    tl.store(Y + at, weights / tl.sum(weights), mask=inside)


@triton.jit
def backward_kernel(Y, DY, DX, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    y = tl.load(Y + at, mask=inside, other=0.0).to(tl.float32)
    dy = tl.load(DY + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(DX + at, y * (dy - tl.sum(y * dy)), mask=inside)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        forward_kernel[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        backward_kernel[(len(y),)](y, dy.contiguous(), dx, y.shape[1], triton.next_power_of_2(y.shape[1]), num_warps=8)
        return dx


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return Softmax.apply(x)
