"""y = cumsum(exp(x - m)) / sum exp(x - m), where m = max x. Rows are read twice, in blocks."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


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
def kernel(X, Y, width, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * width
    peak, total = peak_and_total(X + first, width, BLOCK)
    carry = tl.zeros((), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        p = tl.exp(tl.load(X + first + columns, mask=inside, other=float("-inf")).to(tl.float32) - peak) / total
        tl.store(Y + first + columns, carry + tl.cumsum(p), mask=inside)
        carry += tl.sum(p)


class ModelNew(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        y = logits.new_empty(logits.shape, dtype=torch.float32)
        kernel[(len(y),)](logits.contiguous(), y, y.shape[1], BLOCK, num_warps=8)
        return y
