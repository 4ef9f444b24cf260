"""Byte i gives elements 2i and 2i + 1, each (code - 8) scale."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(PACKED, SCALES, Y, count, group_bytes, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    packed = tl.load(PACKED + at, mask=inside)
    scale = tl.load(SCALES + at // group_bytes, mask=inside).to(tl.float32)
    low, high = (packed & 15).to(tl.float32) - 8, (packed >> 4).to(tl.float32) - 8
    out = tl.program_id(0).to(tl.int64) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    tl.store(Y + out, tl.interleave(low * scale, high * scale), mask=out < 2 * count)


class ModelNew(torch.nn.Module):
    def forward(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        rows, groups, group_bytes = packed.shape
        y, count = scales.new_empty(rows, 2 * groups * group_bytes), packed.numel()
        kernel[(triton.cdiv(count, BLOCK),)](packed.contiguous(), scales.contiguous(), y, count, group_bytes, BLOCK)
        return y
