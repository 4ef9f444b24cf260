"""y = max(x, 0)^2, and dx = 2 max(x, 0) dy."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def forward_kernel(X, Y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(X + at, mask=inside).to(tl.float32)
    positive = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(Y + at, positive * positive, mask=inside)


@triton.jit
def backward_kernel(X, DY, DX, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(X + at, mask=inside).to(tl.float32)
    dy = tl.load(DY + at, mask=inside).to(tl.float32)
    tl.store(DX + at, 2 * tl.maximum(x, 0.0) * dy, mask=inside)


class ReluSquared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        forward_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), BLOCK)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        backward_kernel[(triton.cdiv(x.numel(), BLOCK),)](x, dy.contiguous(), dx, x.numel(), BLOCK)
        return dx


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ReluSquared.apply(x)
