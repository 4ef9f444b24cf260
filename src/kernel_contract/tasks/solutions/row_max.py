"""y[r] = max over c of x[r, c]. tl.max drops NaN, so it is looked for apart."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(X, Y, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * width + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        peak = tl.maximum(peak, x, propagate_nan=tl.PropagateNan.ALL)
    tl.store(Y + row, tl.max(peak) + tl.sum(tl.where(peak != peak, peak, 0.0)))


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(len(x))
        kernel[(len(x),)](x.contiguous(), y, x.shape[1], BLOCK)
        return y
