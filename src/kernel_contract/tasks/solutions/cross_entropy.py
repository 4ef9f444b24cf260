"""loss = logsumexp(x) - x[target], and dx = (softmax(x) - onehot(target)) dy."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def peak_and_total(X, width, BLOCK: tl.constexpr):
    """A row's maximum m and sum exp(x - m), in one pass."""
    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(X + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        highest = tl.maximum(peak, tl.max(x))
        shift = tl.where(highest == float("-inf"), 0.0, highest)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift))
        peak = highest
    return peak, total


@triton.jit
def forward_kernel(X, TARGETS, LOSS, PEAKS, TOTALS, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak, total = peak_and_total(X + row * width, width, BLOCK)
    target = tl.load(TARGETS + row)
    counted = target >= 0
    chosen = tl.load(X + row * width + target, mask=counted).to(tl.float32)
    tl.store(LOSS + row, tl.where(counted, peak - chosen + tl.log(total), 0.0))
    tl.store(PEAKS + row, peak)
    tl.store(TOTALS + row, total)


@triton.jit
def backward_kernel(X, TARGETS, PEAKS, TOTALS, DY, DX, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    target = tl.load(TARGETS + row)
    x = tl.load(X + row * width + columns, mask=inside).to(tl.float32)
    p = tl.exp(x - tl.load(PEAKS + row)) / tl.load(TOTALS + row)
    dx = (p - tl.where(columns == target, 1.0, 0.0)) * tl.load(DY + row)
    tl.store(DX + row * width + columns, tl.where(target >= 0, dx, 0.0), mask=inside)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x, targets = logits.contiguous(), targets.contiguous()
        loss, peaks, totals = (x.new_empty(len(x), dtype=torch.float32) for _ in range(3))
        forward_kernel[(len(x),)](x, targets, loss, peaks, totals, x.shape[1], BLOCK, num_warps=8)
        ctx.save_for_backward(x, targets, peaks, totals)
        return loss

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, targets, peaks, totals = ctx.saved_tensors
        dx = torch.empty_like(x)
        grid = len(x), triton.cdiv(x.shape[1], BLOCK)
        backward_kernel[grid](x, targets, peaks, totals, dy.contiguous(), dx, x.shape[1], BLOCK, num_warps=8)
        return dx, None


class ModelNew(torch.nn.Module):
    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return CrossEntropy.apply(logits, targets)
