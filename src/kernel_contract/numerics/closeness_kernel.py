"""Whether all elements are close, in one pass on the GPU."""

import torch
import triton
import triton.language as tl

_BLOCK = 4096


@triton.jit
def _rounded(x, like):
    return x.to(like.dtype).to(tl.float32)


@triton.jit(do_not_specialize=["count", "loosely"], do_not_specialize_on_alignment=[0, 1])
def _kernel(Values, Centre, Close, count: tl.int64, limit, loosely: tl.int32, BITS: tl.constexpr, BLOCK: tl.constexpr):
    start, lanes = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    inside = lanes < tl.minimum(count - start, BLOCK).to(tl.int32)
    value = tl.load(Values + start + lanes, mask=inside, other=0)
    centre = tl.load(Centre + start + lanes, mask=inside, other=0)
    got, want = value.to(tl.float32), centre.to(tl.float32)
    if loosely:  # With each rounding of `torch.allclose(centre, values, limit, limit)`.
        error, allowed = _rounded(tl.abs(want - got), value), _rounded(tl.abs(limit * got), value)
        close = (got == want) | ((error < float("inf")) & (error <= _rounded(limit + allowed, value)))
    else:
        same = value.to(BITS, bitcast=True) == centre.to(BITS, bitcast=True)
        close = same | (tl.abs(got - want) - limit * tl.abs(want) <= 0)
    if tl.min(close.to(tl.int32)) == 0:
        tl.store(Close, False)


def in_one_pass(values: torch.Tensor, centre: torch.Tensor, limit: float, *, loosely: bool) -> torch.Tensor:
    """Both are flat, and have one dtype of 16 or 32 bits."""
    close, count = centre.new_ones((), dtype=torch.bool), len(centre)
    bits = tl.int32 if centre.element_size() == 4 else tl.int16
    arguments = values.contiguous(), centre.contiguous(), close, count, limit, int(loosely), bits, _BLOCK
    _kernel[(triton.cdiv(count, _BLOCK),)](*arguments, num_warps=8, enable_fp_fusion=False)
    return close
