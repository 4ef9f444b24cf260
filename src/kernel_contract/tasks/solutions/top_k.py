"""Take the largest key k times. One program holds one row."""

import torch
import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**63))


@triton.jit
def rank(x, columns, inside):
    """Integers that order as a stable descending sort does: NaN first, and the lower column among equals."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    ordered = tl.where(x != x, 0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))
    return tl.where(inside, (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - columns), LOWEST)


@triton.jit
def kernel(X, VALUES, POSITIONS, width, k, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    keys = rank(tl.load(X + row * width + columns, mask=inside).to(tl.float32), columns, inside)
    for place in range(0, k):
        position = 0x7FFFFFFF - (tl.max(keys) & 0x7FFFFFFF)
        tl.store(VALUES + row * k + place, tl.load(X + row * width + position))
        tl.store(POSITIONS + row * k + place, position)
        keys = tl.where(columns == position, LOWEST, keys)


class ModelNew(torch.nn.Module):
    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, width = x.shape
        k = min(self.k, width)
        values, positions = x.new_empty(rows, k), x.new_empty(rows, k, dtype=torch.int64)
        kernel[(rows,)](x.contiguous(), values, positions, width, k, triton.next_power_of_2(width))
        return values, positions
