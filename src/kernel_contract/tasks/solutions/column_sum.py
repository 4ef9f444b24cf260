"""y[c] = sum over r of x[r, c]. Each program owns a strip of columns."""

import torch
import triton
import triton.language as tl

BLOCK_R, BLOCK_C = 128, 32


@triton.jit
def kernel(X, Y, height, width, row_stride, column_stride, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    columns = tl.program_id(0).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for start in range(0, height, BLOCK_R):
        rows = start + tl.arange(0, BLOCK_R).to(tl.int64)[:, None]
        inside = (rows < height) & (columns < width)
        total += tl.load(X + rows * row_stride + columns * column_stride, mask=inside, other=0.0).to(tl.float32)
    tl.store(Y + columns, tl.sum(total, 0), mask=columns < width)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        height, width = x.shape
        y = x.new_empty(width)
        kernel[(triton.cdiv(width, BLOCK_C),)](x, y, height, width, x.stride(0), x.stride(1), BLOCK_R, BLOCK_C)
        return y
