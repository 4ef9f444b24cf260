"""y = gate sigmoid(gate) up."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def forward_kernel(GATE, UP, Y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gate = tl.load(GATE + at, mask=inside).to(tl.float32)
    up = tl.load(UP + at, mask=inside).to(tl.float32)
    tl.store(Y + at, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def backward_kernel(GATE, UP, DY, DGATE, DUP, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gate = tl.load(GATE + at, mask=inside).to(tl.float32)
    up = tl.load(UP + at, mask=inside).to(tl.float32)
    dy = tl.load(DY + at, mask=inside).to(tl.float32)
    s = tl.sigmoid(gate)
    tl.store(DGATE + at, dy * up * (s + gate * s * (1 - s)), mask=inside)
    tl.store(DUP + at, dy * gate * s, mask=inside)


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        y = torch.empty_like(up)
        forward_kernel[(triton.cdiv(y.numel(), BLOCK),)](gate, up, y, y.numel(), BLOCK)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        backward_kernel[(triton.cdiv(up.numel(), BLOCK),)](gate, up, dy.contiguous(), dgate, dup, up.numel(), BLOCK)
        return dgate, dup


class ModelNew(torch.nn.Module):
    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return Swiglu.apply(gate, up)
