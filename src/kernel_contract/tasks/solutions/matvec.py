"""y[r] = sum over c of w[r, c] x[c]."""

import torch
import triton
import triton.language as tl

BLOCK_R, BLOCK_C = 16, 256


@triton.jit
def kernel(W, X, Y, height, width, row_stride, column_stride, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for start in range(0, width, BLOCK_C):
        columns = start + tl.arange(0, BLOCK_C)
        inside = (rows[:, None] < height) & (columns < width)
        weight = tl.load(W + rows[:, None] * row_stride + columns * column_stride, mask=inside, other=0.0)
        total += weight.to(tl.float32) * tl.load(X + columns, mask=columns < width, other=0.0).to(tl.float32)
    tl.store(Y + rows, tl.sum(total, 1), mask=rows < height)


class ModelNew(torch.nn.Module):
    def forward(self, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        height, width = weight.shape
        y, strides = x.new_empty(height), (weight.stride(0), weight.stride(1))
        kernel[(triton.cdiv(height, BLOCK_R),)](weight, x.contiguous(), y, height, width, *strides, BLOCK_R, BLOCK_C)
        return y
