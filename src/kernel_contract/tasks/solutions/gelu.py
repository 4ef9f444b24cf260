"""y = x sigmoid(z), where z = sqrt(8 / pi) (x + 0.044715 x^3)."""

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
    gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    tl.store(Y + at, x * gate, mask=inside)


@triton.jit
def backward_kernel(X, DY, DX, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(X + at, mask=inside).to(tl.float32)
    dy = tl.load(DY + at, mask=inside).to(tl.float32)
    gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    slope = 1.5957691216057308 * (1 + 0.134145 * x * x)
    tl.store(DX + at, dy * (gate + x * gate * (1 - gate) * slope), mask=inside)


class Gelu(torch.autograd.Function):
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
        return Gelu.apply(x)
