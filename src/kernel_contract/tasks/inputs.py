"""Make a probe's inputs on the device.

Values are changed where `get_inputs` draws its random numbers, not afterwards, so what it builds from them stays in
the task's domain: a triangular matrix stays triangular, and probabilities still sum to 1.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernel_contract.core.probe import DISCRETE, Probe, Shape
from kernel_contract.core.tensors import is_fp8, seed_everything
from kernel_contract.tasks import borders, discrete, distributions, ids
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.sources import NARROW, End, Refill, call_get_inputs
from kernel_contract.tasks.weights import is_uniform

_MAX_TRACED, _MOST_SAMPLED = 16, 1 << 24
_HALF_MAX = torch.finfo(torch.float16).max


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, torch.Tensor) and not _is_float(value) and not value.is_complex())


def _changed(own: list[Any], others: list[Any]) -> set[int]:
    pairs = ((i, x, others[i]) for i, x in enumerate(own) if isinstance(x, torch.Tensor))
    return {i for i, x, other in pairs if x.shape != other.shape or not torch.equal(x, other)}


def _sample(x: torch.Tensor) -> torch.Tensor:
    """An fp32 copy, thinned if it is large. Weights whose sizes are fixed may take a quarter of the GPU."""
    return x.reshape(-1)[:: x.numel() // _MOST_SAMPLED | 1].to(torch.float32, copy=True)


class _Source(NamedTuple):
    shape: torch.Size
    sample: torch.Tensor


def _stands_for_reals(name: str, x: Any) -> bool:
    """Labels, indices and masks do not, whatever their dtype. A state that starts at zero does."""
    if not _is_float(x) or not x.dim():
        return False
    wide = x.float() if x.numel() <= _MOST_SAMPLED else _sample(x)
    return not torch.equal(wide, wide.round()) or (is_uniform(wide) and not discrete.is_named_mask(name, wide))


def _rescales(x: torch.Tensor, source: _Source) -> bool:
    """Whether x is `a * source + b`, and so has no structure to keep."""
    if x.numel() != source.shape.numel():
        return False
    return bool(torch.stack([_sample(x), source.sample]).corrcoef()[0, 1].abs() > 0.999)


class Inputs:
    def __init__(self, problem: Problem, device: torch.device, shape: Shape) -> None:
        """Learn, at a modest `shape`, which inputs may take other values."""
        self._problem, self._device = problem, device
        self.thresholds: tuple[float, ...] = ()  # At which the reference may have a kink.
        sources: list[_Source] = []
        self._fp8: dict[int, torch.dtype] = {}  # They are worked on in fp32.
        own, structure = self._call(shape, 0, lambda x: sources.append(_Source(x.shape, _sample(x))))
        redrawn = _changed(own, self._call(shape, 0, lambda x: x.mul_(-0.75))[0])
        reseeded = _changed(own, self._call(shape, 1)[0])
        self.names = problem.input_names(tree_unflatten(own, structure))
        tensors = [i for i, x in enumerate(own) if isinstance(x, torch.Tensor)]
        self._free = [i for i in tensors if _stands_for_reals(self.names[i], own[i])]
        # These are constant, or come from numpy, say. There is no draw to change, so they are overwritten instead.
        self._direct = [i for i in self._free if i not in redrawn]
        self._plain = [i for i in self._free if i in self._direct or any(_rescales(own[i], x) for x in sources)]
        self._finite = [i for i in self._free if bool(own[i].isfinite().all())]
        self._discrete = [i for i in tensors if i not in self._free and own[i].dim()]
        self._kept = [i for i in tensors if i not in self._free and i in redrawn]
        self._patterned = [
            i
            for i in self._discrete
            if discrete.has_pattern(self.names[i], own[i])
            if (i not in self._kept and i not in reseeded)
            or discrete.counts_up(own[i])
            or (discrete.is_binary(own[i]) and (own[i].dtype == torch.bool or "mask" in self.names[i]))
        ]
        self._masks = [i for i in self._patterned if discrete.is_mask(self.names[i], own[i])]
        self._rising = [i for i in self._patterned if i not in self._masks and not is_uniform(own[i])]
        self._additive = {i: float(own[i].min()) for i in self._discrete if discrete.is_additive_mask(own[i])}
        self.has_integers, self.has_masks = bool(self._discrete), bool(self._masks or self._additive)
        self._fixed = [i for i, x in enumerate(own) if _is_integer(x) and i not in redrawn | reseeded]
        fixed = [i for i in self._discrete if i in self._fixed and i not in self._patterned]
        self._borders = list(filter(None, (borders.find(self.names[i], i, own) for i in fixed)))
        alone = len(fixed) == len(self._discrete) == 1  # Other integers may have to agree with them.
        self.has_borders = alone and bool(self._borders)
        only = self._discrete * (len(self._discrete) == 1)  # These may be drawn at random too.
        self.borders_at = next((i for i in only if borders.find(self.names[i], i, own)), None)
        lone = fixed if alone and not self._borders else []
        self._ids = {i: vary for i in lone if (vary := ids.how_to_vary(self.names[i], own[i]))}
        self.has_patterns, self.has_fixed_integers = bool(self._patterned or self._ids), bool(self._fixed)
        self.tensor_names = tuple(self.names[i] for i in tensors)
        fed = [self._fed_by(place, shape, own) for place in range(len(sources))] + [[i] for i in self._direct]
        self.source_names = tuple(" and ".join(self.names[i] for i in inputs) for inputs in fed)
        ranks = [len(x.shape) for x in (*sources, *(own[i] for i in self._direct))]
        self.source_ranks = tuple(rank if inputs else 0 for rank, inputs in zip(ranks, fed, strict=True))
        floats = [i for i, x in enumerate(own) if _is_float(x) and i not in self._fp8]
        self.dtype = next((own[i].dtype for i in floats), torch.float32)
        # An fp32 input of a 16-bit task, such as a scale, is fp32 in every dtype.
        self._retyped = [i for i in floats if not (self.dtype in NARROW and own[i].dtype == torch.float32)]
        places = tree_unflatten(list(range(len(own))), structure)
        declared = {
            index: bounds
            for position, bounds in problem.bounds.items()
            for index in tree_flatten(places[position : position + 1])[0]
        }
        self._bounds = {index: bounds for index, bounds in declared.items() if _is_float(own[index])}
        self._integer_bounds = {index: bounds for index, bounds in declared.items() if index in self._discrete}

    def _call(self, shape: Shape, seed: int, refill: Refill | None = None, **options: Any) -> tuple[list[Any], Any]:
        seed_everything(seed)
        flat, structure = call_get_inputs(self._problem, shape, self._device, refill, **options)
        self._fp8 = {i: x.dtype for i, x in enumerate(flat) if isinstance(x, torch.Tensor) and is_fp8(x)}
        return [x.float() if i in self._fp8 else x for i, x in enumerate(flat)], structure

    def _fed_by(self, place: int, shape: Shape, own: list[Any]) -> list[int]:
        if place >= _MAX_TRACED:
            return []
        places = iter(range(place, -(1 << 30), -1))
        changed = _changed(own, self._call(shape, 0, lambda x: x if next(places) else x.mul_(-0.75))[0])
        return [i for i in self._free if i in changed]

    def draw(self, probe: Probe, seed: int, instead_of_poison: float | None = None) -> list[Any]:
        dtype = getattr(torch, probe.dtype) if probe.dtype else self.dtype
        fill = distributions.FILLS.get(probe.values, distributions.FILLS["signed"])
        end: End | None = "varied" if probe.values == "varied" else discrete.ENDS.get(probe.values)
        place = 0

        def refill(x: torch.Tensor) -> None:
            nonlocal place
            fill(x, dtype, place)
            if probe.poison and probe.poison.source in (None, place):
                value = float(probe.poison.value) if instead_of_poison is None else instead_of_poison
                distributions.poison(x, probe.poison, value)
            place += 1

        points = self.thresholds if probe.values == "kinks" else ()
        flat, structure = self._call(probe.shape, seed, refill, widen=bool(probe.dtype), end=end, points=points)
        for index in self._direct:
            flat[index] = flat[index].clone()
            refill(flat[index])
        if self._kept:
            own, _ = self._call(probe.shape, seed, end=end)
            flat = [own[index] if index in self._kept else x for index, x in enumerate(flat)]
            del own
        self._adjust(flat, probe, dtype)
        for index, (low, high) in self._bounds.items():
            flat[index] = flat[index].clamp(low, high)
        if probe.dtype:
            flat = [x.to(dtype) if index in self._retyped else x for index, x in enumerate(flat)]
        for index in () if probe.poison else self._finite:
            if flat[index].dtype == torch.float16:  # Its range is soon left, and only a poison is meant to be infinite.
                flat[index] = flat[index].clamp(-_HALF_MAX, _HALF_MAX)
        for index, narrow in self._fp8.items():
            x, most = flat[index], torch.finfo(narrow).max
            flat[index] = (x if probe.poison else x.nan_to_num(most)).clamp(-most, most).to(narrow)
        return list(tree_unflatten(flat, structure))

    def broken_borders(self, inputs: list[Any]) -> str | None:
        flat, _ = tree_flatten(inputs)
        names = (self.names[each.place] for each in self._borders if not each.hold(flat))
        return next((f"at these sizes, {name} no longer rises to the number of tokens" for name in names), None)

    def negative(self, inputs: list[Any], probe: Probe) -> set[str]:
        """The integer inputs that are below zero because of the sizes, and not of a draw or of the probe."""
        flat, _ = tree_flatten(inputs)
        fixed = (i for i in self._fixed if i not in self._integer_bounds or probe.values != "lowest")
        values = ((self.names[i], torch.as_tensor(flat[i])) for i in fixed)
        return {name for name, x in values if x.dtype.is_signed and (x < 0).any()} - dict(probe.scalars).keys()

    def stand_ins(self, probe: Probe) -> list[Any]:
        """The probe's inputs as meta tensors."""
        flat, structure = call_get_inputs(self._problem, probe.shape, torch.device("meta"), widen=bool(probe.dtype))
        self._set_scalars(flat, probe)
        for index in self._retyped:
            flat[index] = flat[index].to(getattr(torch, probe.dtype)) if probe.dtype else flat[index]
        return list(tree_unflatten(flat, structure))

    def _adjust(self, flat: list[Any], probe: Probe, dtype: torch.dtype) -> None:
        """What must hold of the inputs themselves, and not of the draws behind them."""
        for rank, index in enumerate(self._free):
            if (factor := distributions.scale(probe.values, dtype, rank)) != 1:
                flat[index] = flat[index] * factor
            if probe.values == "coarse":
                flat[index] = flat[index].bfloat16().to(flat[index].dtype)
            if probe.values in ("kinks", "first_kinks") and index in self._plain:
                flat[index] = flat[index].clone()
                if rank and probe.values == "first_kinks":  # Scaling by these leaves a half a half.
                    flat[index].random_(-1, 2).exp2_()
                else:
                    distributions.kinks(flat[index], self.thresholds)
        for index in self._patterned if probe.values in DISCRETE else ():
            if index not in self._rising or flat[index].shape[-1] > 1:  # One position would pass for a constant.
                flat[index] = discrete.without_pattern(self.names[index], flat[index], probe.values)
        for index, vary in self._ids.items() if probe.values == "varied" else ():
            flat[index] = vary(flat[index])
        for index in (*self._masks, *self._additive) if probe.values in discrete.RUNS else ():
            flat[index] = discrete.in_runs(flat[index], probe.values, self._additive.get(index))
        for index in self._discrete if probe.values in distributions.STEADY else ():
            if discrete.is_mask(self.names[index], flat[index]):  # Its rarer value is the one that resets a state.
                flat[index] = torch.full_like(flat[index], bool(flat[index].float().mean() > 0.5))
        for index, bounds in self._integer_bounds.items() if probe.values in ("lowest", "highest") else ():
            flat[index] = self._at_bound(flat[index], bounds[probe.values == "highest"], probe)
        self._set_scalars(flat, probe)
        for each in self._borders if self.has_borders and probe.values in DISCRETE else ():
            flat[each.place] = each.moved(flat, self._problem, probe.shape, far=probe.values != "varied")

    def _set_scalars(self, flat: list[Any], probe: Probe) -> None:
        for name, value in probe.scalars:
            if name in self.names:
                old = flat[self.names.index(name)]
                flat[self.names.index(name)] = torch.full_like(old, value) if isinstance(old, torch.Tensor) else value

    def _at_bound(self, x: torch.Tensor, bound: float | None, probe: Probe) -> torch.Tensor:
        """Unless it has a structure to keep, as a permutation has, or ends at a size, as lengths and indices do."""
        if bound is None or not abs(bound) < 2**31 or not is_uniform(x):
            return x
        if probe.values == "lowest":
            return torch.full_like(x, math.ceil(bound))
        sizes = (self._problem.literals | dict(probe.shape)).values()
        return x if any(0 <= size - int(x.max()) <= 1 for size in sizes) else torch.full_like(x, math.floor(bound))

    def patterns(self, inputs: list[Any]) -> dict[int, torch.Tensor]:
        """The masks, lengths, positions and ids that `get_inputs` makes alike in every draw, by their place."""
        flat, _ = tree_flatten(inputs)
        return {index: flat[index] for index in (*self._patterned, *self._ids)}

    def earlier(self, probe: Probe, inputs: list[Any], seed: int, patterns: dict[int, torch.Tensor]) -> list[Any]:
        """The inputs of the call before this probe's, with these other `patterns`. Shapes and strides stay."""
        flat, structure = tree_flatten(inputs)
        others, _ = tree_flatten(self.draw(probe.but(values="own", poison=None), seed))
        tensors = [index for index, x in enumerate(flat) if isinstance(x, torch.Tensor)]
        if any(flat[index].shape != others[index].shape for index in tensors):
            return inputs
        for index in tensors if probe.earlier_in is None else [tensors[probe.earlier_in]]:
            if probe.earlier == "nudged":
                others[index] = None  # It may take a fifth of the GPU.
                others[index] = _with_swaps(flat[index]) if index in self._free else flat[index]
            elif index in patterns and patterns[index].shape == flat[index].shape:
                others[index] = patterns[index]
            ours, other = flat[index], others[index]
            alike = ours.is_contiguous() and ours.stride() == other.stride() and not other.storage_offset()
            flat[index] = other if alike and ours.dtype == other.dtype else torch.empty_like(ours).copy_(other)
        return list(tree_unflatten(flat, structure))

    def finite(self, inputs: list[Any]) -> list[torch.Tensor]:
        """The real inputs that are finite in the task's own draws."""
        flat, _ = tree_flatten(inputs)
        return [flat[index] for index in self._finite]

    def rounded(self, inputs: list[Any]) -> list[torch.Tensor]:
        """The inputs that stand for real numbers, and so are known only to one rounding."""
        flat, _ = tree_flatten(inputs)
        return [flat[index] for index in self._free if index not in self._fp8]


def _with_swaps(x: torch.Tensor) -> torch.Tensor:
    """Its ends, extremes and total stay, and so does nearly any sample of it."""
    flat = x.reshape(-1).clone()
    if (quarter := len(flat) // 4) > 0:
        at = (torch.randint(quarter, (2,), device="cpu").unique() + quarter).to(x.device)
        flat[at], flat[at + quarter] = flat[at + quarter], flat[at]
    return flat.view(x.shape)
