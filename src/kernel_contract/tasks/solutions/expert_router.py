"""A softmax over all experts, read at the largest keys. A program takes several tokens."""

import torch
import triton
import triton.language as tl

BLOCK_R = 16
LOWEST = tl.constexpr(-(2**63))


@triton.jit
def rank(x, columns, inside):
    """Integers that order as a stable descending sort does: NaN first, and the lower column among equals."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    ordered = tl.where(x != x, 0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))
    return tl.where(inside, (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - columns), LOWEST)


@triton.jit
def kernel(X, WEIGHTS, CHOSEN, height, width, k, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R), tl.arange(0, BLOCK)
    inside = (rows[:, None] < height) & (columns < width)
    x = tl.load(X + rows[:, None] * width + columns, mask=inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, 1)[:, None])
    p = weights / tl.sum(weights, 1)[:, None]
    keys = rank(x, columns, inside)
    for place in range(0, k):
        expert = 0x7FFFFFFF - (tl.max(keys, 1) & 0x7FFFFFFF)
        taken = columns == expert[:, None]
        tl.store(WEIGHTS + rows * k + place, tl.sum(tl.where(taken, p, 0.0), 1), mask=rows < height)
        tl.store(CHOSEN + rows * k + place, expert, mask=rows < height)
        keys = tl.where(taken, LOWEST, keys)


class ModelNew(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        height, width = logits.shape
        k, block = min(2, width), triton.next_power_of_2(width)
        weights, chosen = (logits.new_empty(height, k, dtype=dtype) for dtype in (torch.float32, torch.int64))
        kernel[(triton.cdiv(height, BLOCK_R),)](logits.contiguous(), weights, chosen, height, width, k, BLOCK_R, block)
        return weights, chosen
