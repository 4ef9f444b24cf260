"""Copy page table[b, p] of cache [capacity, page size, width] to place p of sequence b."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def kernel(CACHE, TABLE, Y, size, BLOCK: tl.constexpr):
    place = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    page = tl.load(TABLE + place)
    values = tl.load(CACHE + page * size + at, mask=inside & (page >= 0), other=0.0)
    tl.store(Y + place * size + at, values, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, cache: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        (batch, pages), (_, page_size, width) = table.shape, cache.shape
        y = cache.new_empty(batch, pages * page_size, width)
        grid = batch * pages, triton.cdiv(page_size * width, BLOCK)
        kernel[grid](cache.contiguous(), table.contiguous(), y, page_size * width, BLOCK)
        return y
