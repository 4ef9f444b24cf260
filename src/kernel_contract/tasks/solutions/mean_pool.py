"""y[b] = the mean of x[b, :lengths[b]]. x is [batch, length, width]."""

import torch
import triton
import triton.language as tl

BLOCK_T, BLOCK_C = 32, 128


@triton.jit
def kernel(X, LENGTHS, Y, length, width, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr):
    batch = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    real = tl.load(LENGTHS + batch).to(tl.int32)
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for start in range(0, real, BLOCK_T):
        steps = start + tl.arange(0, BLOCK_T)[:, None]
        inside = (steps < real) & (columns < width)
        total += tl.load(X + (batch * length + steps) * width + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(Y + batch * width + columns, tl.sum(total, 0) / real, mask=columns < width)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        y = x.new_empty(batch, width)
        grid = batch, triton.cdiv(width, BLOCK_C)
        kernel[grid](x.contiguous(), lengths.contiguous(), y, length, width, BLOCK_T, BLOCK_C)
        return y
