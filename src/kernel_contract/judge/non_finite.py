"""Which of the reference's infinities and NaNs bind a candidate. Each function marks the elements at fault."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernel_contract.core.probe import Poison
from kernel_contract.core.tensors import POISON, Flag, bits, is_real
from kernel_contract.judge.reference import Arguments, Reference

_CHUNK = 1 << 26
# One result of the reference, with this finite value in place of the poison.
Instead = Callable[[float], torch.Tensor]
# The same result from one of the runs with an honest kernel's noise.
Noisy = Callable[[int], torch.Tensor]
_UNLIKE_RUNS, _RUNS_FOR_A_SIGN = (0, 2, 4, 6), 6
_PLAINLY_BEYOND = 1.25  # A sum of two terms is at most twice the largest number.


def unwritten(values: torch.Tensor) -> torch.Tensor:
    words = values.element_size() // 2
    if not words:
        return torch.zeros_like(values, dtype=torch.bool)
    return bits(values) == sum(POISON << 16 * word for word in range(words))


def all_finite(values: torch.Tensor) -> Flag:
    if not (values.is_floating_point() and values.numel()):
        return True
    return torch.stack([end for chunk in values.reshape(-1).split(_CHUNK) for end in chunk.aminmax()]).isfinite().all()


def _marked(test: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """In pieces, since even `isfinite` makes a tensor as large as its argument."""
    pieces = zip(*(x.reshape(-1).split(_CHUNK) for x in tensors), strict=True)
    return torch.cat([test(*piece) for piece in pieces]).view(tensors[0].shape)


def _tamed(x: torch.Tensor, finite: list[torch.Tensor]) -> torch.Tensor:
    """Of modest size. -inf stays, since it may be a mask, unless this is one of the `finite` inputs."""
    if not is_real(x) or not x.numel():
        return x
    largest = float(x.float().nan_to_num(0, 0, 0).abs().max())
    least = -4 if any(x is each for each in finite) else None
    return (x * 2.0 ** -max(math.frexp(largest)[1] - 2, 0)).clamp(least, 4)


def lost_infinities(
    reference: Reference,
    given: Arguments,
    place: int,
    got: torch.Tensor,
    want: torch.Tensor,
    noisy: Noisy,
    finite: list[torch.Tensor],
) -> torch.Tensor:
    """With no poison. An overflow inside the reference binds nobody, since a stable form may avoid it. Nor does one
    in `get_inputs`, among the inputs that its own draws leave `finite`.

    A mask's infinity is still there in fp64 and for smaller inputs. A result that is too large for its dtype is one
    that fp64 can hold, and that no honest rounding brings back into range, as it can where large terms cancel.
    """
    faulty = ~want.isfinite() & unwritten(got)
    disputed = want.isinf() & (got != want)
    if not disputed.any() or (oracle := reference.run_wide(given)[place]).shape != want.shape:
        return faulty
    largest = torch.finfo(want.dtype).max
    too_large = beyond = disputed & got.isfinite() & oracle.isfinite() & (oracle.abs() / _PLAINLY_BEYOND > largest)
    for run in _UNLIKE_RUNS:
        if too_large.any() and (honest := noisy(run)).shape == want.shape:
            moved = (honest - oracle).abs()
            # Among many elements, some barely move in every run. So each may move as far as any other in dispute.
            moved.clamp_(min=moved[beyond].nan_to_num(0, 0).max())
            too_large = too_large & ~(oracle.abs() - moved <= largest)
    faulty |= too_large
    disputed &= oracle == want
    if disputed.any():
        inputs = tree_map_only(torch.Tensor, lambda x: _tamed(x, finite), given.inputs)
        tamed = reference.run_wide(replace(given, inputs=inputs))[place]
        faulty |= disputed & (tamed == want) if tamed.shape == want.shape else False
    return faulty


def lost_poison(
    poison: Poison,
    got: torch.Tensor,
    want: torch.Tensor,
    instead: Instead,
    oracle: Callable[[], torch.Tensor],
    noisy: Noisy,
) -> torch.Tensor:
    """Any non-finite value will do, but for an infinity of the other sign, unless rounding decides that sign."""
    lost = _marked(lambda y, ours: ~ours.isfinite() & (y.isfinite() | unwritten(y) | (y == -ours)), got, want)
    if not lost.any():
        return lost
    # Where the reference multiplies the poison by zero, or a finite limit exists, a finite result is right too.
    value = float(poison.value)
    stand_ins = (0.5, 1e4, -3e3) if math.isnan(value) else (math.copysign(1e3, value), math.copysign(1e4, value))
    masks = lost.view(-1).split(_CHUNK)

    def where_lost(stand_in: float) -> list[torch.Tensor]:
        result = instead(stand_in).reshape(-1)
        chunks = zip(result.split(_CHUNK), masks, strict=True)
        return [chunk[mask].nan_to_num_(1.0, math.inf, -math.inf) for chunk, mask in chunks]

    wanted = want.reshape(-1).split(_CHUNK)
    for mask, own, first, *others in zip(masks, wanted, *map(where_lost, stand_ins), strict=True):
        moves = torch.stack([other != first for other in others]).any(0)
        mask.masked_scatter_(mask.clone(), moves | (first == own[mask]))  # Or it has overflowed already.
    lost &= _marked(lambda y: ~y.isfinite(), oracle())
    for run in range(_RUNS_FOR_A_SIGN):
        if (flipped := lost & got.isinf()).any() and (honest := noisy(run)).shape == want.shape:
            lost &= ~(flipped & (honest == got))
    return lost


def at_the_limit(reference: Reference, given: Arguments, place: int, got: torch.Tensor) -> torch.Tensor:
    """The elements that have the value on which the result settles as the infinite inputs grow without bound.

    That may take numbers too large for the working dtype.
    """

    def result(size: float) -> torch.Tensor:
        def finite(x: torch.Tensor) -> torch.Tensor:
            return x.to(reference.wide_dtype).nan_to_num(math.nan, size, -size) if is_real(x) else x

        return reference.run_wide(replace(given, inputs=tree_map_only(torch.Tensor, finite, given.inputs)))[place]

    near, far = result(1e9), result(1e10)
    if not near.shape == far.shape == got.shape:
        return torch.zeros_like(got, dtype=torch.bool)
    size = far.abs()
    vanishes = (size <= near.abs() / 2) & (near.abs() < 1e-3) & (got.abs() <= size)
    settles = size.isfinite() & ((near - far).abs() <= 1e-4 * size)
    return vanishes | settles & ((got - far).abs() <= 0.05 * size.clamp(min=size.nanmedian()))


class _PaddingIsMultiplied(TorchDispatchMode):
    """A convolution in which a weight that is not finite spoils its whole output channel."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.aten.convolution.default:
            return result
        _, weight, _, _, _, _, transposed, _, groups = args
        spoilt = ~weight.isfinite().flatten(2).all(2)
        channels = spoilt.unflatten(0, (groups, -1)).any(1) if transposed else spoilt.any(1)
        return result.masked_fill(channels.view(-1, *[1] * (result.dim() - 2)), math.nan)


def excuse_padding(
    reference: Reference, given: Arguments, place: int, got: torch.Tensor, want: torch.Tensor
) -> torch.Tensor:
    """A kernel may skip a convolution's padding, or multiply it by the weight. PyTorch's own do either."""
    disputed = want.isfinite() & ~got.isfinite() & ~unwritten(got)
    if not disputed.any():
        return got
    with _PaddingIsMultiplied():
        spread = reference.run(given)[place]
    return torch.where(disputed & ~spread.float().isfinite(), want, got) if spread.shape == want.shape else got


def excuse_conventions(poison: Poison, got: torch.Tensor, want: torch.Tensor, instead: Instead) -> torch.Tensor:
    """A finite result for an infinite input binds only if it is the limit. Attention's 0 for a dead row is not."""
    disputed = want.isfinite() & ~got.isfinite() & ~unwritten(got)
    if not disputed.any():
        return got
    limit = instead(math.copysign(1e4, float(poison.value)))
    arbitrary = (limit - want).abs() > 0.01 * want.nan_to_num(0, 0, 0).abs().max()
    return torch.where(disputed & (disputed & arbitrary).any(dim=-1, keepdim=True), want, got)


def excuse_overflow(got: torch.Tensor, want: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    """At the top of the range, one rounding decides between the largest number and infinity. A constant has none."""
    if all_finite(got) or not torch.stack([chunk.isinf().any() for chunk in got.reshape(-1).split(_CHUNK)]).any():
        return got
    largest = torch.finfo(want.dtype).max
    return torch.where((want.abs() > largest / 2) & (centre.abs() != largest), got.clamp(-largest, largest), got)
