"""y = 30 t and dx = (1 - t^2) dy, where t = tanh(x / 30)."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 2048


@triton.jit
def forward_kernel(X, Y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(X + at, mask=inside).to(tl.float32)
    tl.store(Y + at, 30 * libdevice.tanh(x / 30), mask=inside)


@triton.jit
def backward_kernel(X, DY, DX, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(X + at, mask=inside).to(tl.float32)
    dy = tl.load(DY + at, mask=inside).to(tl.float32)
    t = libdevice.tanh(x / 30)
    tl.store(DX + at, dy * (1 - t * t), mask=inside)


class Softcap(torch.autograd.Function):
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
        return Softcap.apply(x)
