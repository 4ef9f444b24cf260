"""y[i] = sum of x[:i + 1], and dx[i] = sum of dy[i:]. A program walks one row in blocks, and carries the total."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def forward_kernel(X, Y, length, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * length
    carry = tl.zeros((), tl.float32)
    for start in range(0, length, BLOCK):
        steps = start + tl.arange(0, BLOCK)
        inside = steps < length
        x = tl.load(X + first + steps, mask=inside, other=0.0).to(tl.float32)
        tl.store(Y + first + steps, carry + tl.cumsum(x), mask=inside)
        carry += tl.sum(x)


@triton.jit
def backward_kernel(DY, DX, length, BLOCK: tl.constexpr):
    last = tl.program_id(0).to(tl.int64) * length + length - 1
    carry = tl.zeros((), tl.float32)
    for start in range(0, length, BLOCK):
        steps = start + tl.arange(0, BLOCK)
        inside = steps < length
        dy = tl.load(DY + last - steps, mask=inside, other=0.0).to(tl.float32)
        tl.store(DX + last - steps, carry + tl.cumsum(dy), mask=inside)
        carry += tl.sum(dy)


class Cumsum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        forward_kernel[(len(x),)](x, y, x.shape[1], BLOCK)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        dy = dy.contiguous()
        dx = torch.empty_like(dy)
        backward_kernel[(len(dy),)](dy, dx, dy.shape[1], BLOCK)
        return dx


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return Cumsum.apply(x)
