"""y[r, c] = (codes[r, c] - zero_points[r]) scales[r]."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def kernel(CODES, SCALES, ZERO_POINTS, Y, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    codes = tl.load(CODES + row * row_stride + columns * column_stride, mask=inside).to(tl.float32)
    centred = codes - tl.load(ZERO_POINTS + row).to(tl.float32)
    tl.store(Y + row * width + columns, centred * tl.load(SCALES + row).to(tl.float32), mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor) -> torch.Tensor:
        height, width = codes.shape
        y = scales.new_empty(height, width)
        rowwise = scales.contiguous(), zero_points.contiguous()
        kernel[height, triton.cdiv(width, BLOCK)](codes, *rowwise, y, width, codes.stride(0), codes.stride(1), BLOCK)
        return y
