"""y[t] = table[ids[t]] sqrt(width)."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(TABLE, IDS, Y, width, scale, row_stride, column_stride, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    row = tl.load(TABLE + tl.load(IDS + token) * row_stride + columns * column_stride, mask=inside)
    tl.store(Y + token * width + columns, row.to(tl.float32) * scale, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        width = table.shape[1]
        y = table.new_empty(len(ids), width)
        grid = len(ids), triton.cdiv(width, BLOCK)
        kernel[grid](table, ids.contiguous(), y, width, width**0.5, table.stride(0), table.stride(1), BLOCK)
        return y
