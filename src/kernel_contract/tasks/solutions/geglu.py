"""y = gelu(gate) value, with both read in place from packed [rows, 2 width]."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(PACKED, Y, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    at = PACKED + row * row_stride + columns * column_stride
    gate = tl.load(at, mask=inside).to(tl.float32)
    value = tl.load(at + width * column_stride, mask=inside).to(tl.float32)
    gelu = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    tl.store(Y + row * width + columns, gelu * value, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        rows, width = packed.shape[0], packed.shape[1] // 2
        y = packed.new_empty(rows, width)
        kernel[rows, triton.cdiv(width, BLOCK)](packed, y, width, packed.stride(0), packed.stride(1), BLOCK)
        return y
