"""scale = max |x| / 127, and code = x / scale, rounded to even. One program holds one row."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def kernel(X, CODES, SCALES, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    x = tl.load(X + at, mask=inside, other=0.0)
    peak = tl.max(tl.abs(x)) + tl.sum(tl.where(x != x, x, 0.0))  # tl.max drops NaN.
    scale = tl.maximum(peak, 1e-12, propagate_nan=tl.PropagateNan.ALL) / 127
    code = libdevice.rint(tl.div_rn(x, scale))
    tl.store(CODES + at, tl.where(code == code, code, 0.0).to(tl.int8), mask=inside)
    tl.store(SCALES + tl.program_id(0), scale)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        height, width = x.shape
        codes, scales = x.new_empty(height, width, dtype=torch.int8), x.new_empty(height, 1)
        kernel[(height,)](x.contiguous(), codes, scales, width, triton.next_power_of_2(width), num_warps=8)
        return codes, scales
