"""The maximum of keys that hold a value above its position."""

import torch
import triton
import triton.language as tl

BLOCK = 2048
LOWEST = tl.constexpr(-(2**63))


@triton.jit
def rank(x, columns, inside):
    """Integers that order as a stable descending sort does: NaN first, and the lower column among equals."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    ordered = tl.where(x != x, 0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))
    return tl.where(inside, (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - columns), LOWEST)


@triton.jit
def kernel(X, Y, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    best = tl.full((BLOCK,), LOWEST, tl.int64)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        x = tl.load(X + row * width + columns, mask=inside).to(tl.float32)
        best = tl.maximum(best, rank(x, columns, inside))
    tl.store(Y + row, 0x7FFFFFFF - (tl.max(best) & 0x7FFFFFFF))


class ModelNew(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        y = logits.new_empty(len(logits), dtype=torch.int64)
        kernel[(len(y),)](logits.contiguous(), y, logits.shape[1], BLOCK, num_warps=8)
        return y
