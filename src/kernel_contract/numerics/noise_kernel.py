"""`Noise`'s changes to a large tensor, each in one pass on the GPU. PyTorch's operators take five to ten."""

import torch
import triton
import triton.language as tl

from kernel_contract.numerics.noise_changes import Change

_BLOCK = 2048
_JITTER_BY_EACH = tl.constexpr(Change.JITTER_BY_EACH.value)
_TRUNCATE, _SHRINK = tl.constexpr(Change.TRUNCATE.value), tl.constexpr(Change.SHRINK.value)


@triton.jit
def _mixed(x):
    """MurmurHash3's last step."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit(do_not_specialize=["count", "change", "seed"], do_not_specialize_on_alignment=[0, 1, 2])
def _kernel(
    Source,
    Target,
    Amounts,
    count: tl.int64,
    change: tl.int32,
    seed: tl.int32,
    relative: tl.float64,
    absolute: tl.float64,
    BLOCK: tl.constexpr,
):
    start, lanes = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    inside = lanes < tl.minimum(count - start, BLOCK).to(tl.int32)
    x = tl.load(Source + start + lanes, mask=inside)
    share, amount = tl.full((), relative, tl.float64).to(x.dtype), tl.full((), absolute, tl.float64).to(x.dtype)
    word = x.to(tl.float32).to(tl.int32, bitcast=True)
    of_block = _mixed(_mixed(seed.to(tl.uint32)) + tl.program_id(0).to(tl.uint32))
    drawn = _mixed(of_block ^ _mixed(lanes.to(tl.uint32)))
    if change <= _JITTER_BY_EACH:
        push = tl.where((drawn & 1) == 1, 1.0, -1.0).to(x.dtype)
        y = x * (push * share + 1)
        shift = tl.where(word < 0, -push, push) * amount
        if change == _JITTER_BY_EACH:
            y += shift * tl.load(Amounts + start + lanes, mask=inside)
        elif amount != 0:
            y += shift
    elif change == _TRUNCATE:
        lost = x - (word & -8192).to(tl.float32, bitcast=True)
        y = x - share * tl.where(tl.abs(lost) < float("inf"), lost, 0)
    elif change == _SHRINK:
        y = x * (1 - share * ((drawn >> 8).to(x.dtype) * 2.0**-24))
    else:
        y = x * (tl.where((word >> 12) * seed < 0, -share, share) + 1)
    tl.store(Target + start + lanes, y, mask=inside)


def apply(
    change: Change,
    source: torch.Tensor,
    target: torch.Tensor,
    seed: int,
    relative: float,
    absolute: float = 0.0,
    amounts: torch.Tensor | None = None,
) -> torch.Tensor:
    """All are contiguous, and alike. `target` may be `source`."""
    tensors, count = (source, target, source if amounts is None else amounts), source.numel()
    _kernel[(triton.cdiv(count, _BLOCK),)](*tensors, count, int(change), seed, relative, absolute, _BLOCK)
    return target
