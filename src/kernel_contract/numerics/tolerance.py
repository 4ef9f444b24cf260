"""Compare one output with the oracle's, in three ways: overall, tile by tile, and among elements of like size."""

import math
from copy import copy
from dataclasses import dataclass

import torch

from kernel_contract.core.tensors import Flag, is_real
from kernel_contract.numerics.closeness import within_roundings
from kernel_contract.numerics.precision import Precision

_CHUNK = 1 << 23
_MIN_TILE, _MAX_TILE = 256, 1 << 20
_MOST_TILES_ON_HOST = 1 << 15  # There they are judged with no further wait for the GPU.
# The largest of many errors varies more than their mean square does.
_PEAK_MARGIN = 2.0
# Runs that disagree with each other are too few to trust, up to this factor.
_MAX_SPREAD = 4.0
# An honest kernel may mix rows, as in total minus prefix, so no tile is held tighter than this share of the loosest.
_TIGHTEST_TILE = 1 / 64

# An element's octave is its exponent in fp32. Zero, and what is not judged, are in octave 0.
OCTAVES, _LANES = 256, 8192
# An octave may hold few elements, and so few samples of an honest error.
_OCTAVE_MARGIN = 4.0
# The smallest elements are small by cancellation, and are judged together: this many, or one in this many.
_SMALLEST = 64
# Unless this many of them lie this many octaves below all the rest, as beside a mask.
_GAP = 8
# An intermediate value may underflow, and be scaled up afterwards.
_UNDERFLOW = 2.0**-63


def _tile_length(tensor: torch.Tensor) -> int:
    row = max(tensor.shape[-1], 1) if tensor.dim() else 1
    return min(row * math.ceil(_MIN_TILE / row), _MAX_TILE)


def _errors(values: torch.Tensor, centre: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """|values - centre| and |centre|. Both are 0 where the centre is not finite, which marks what is not judged."""
    judged = centre.isfinite()
    centre = centre.double()
    error = (values.double() - centre).abs_().nan_to_num_(math.inf, math.inf)
    return error.where(judged, 0), centre.abs().where(judged, 0)


def _octave(magnitude: torch.Tensor) -> torch.Tensor:
    return magnitude.float().view(torch.int32) >> 23


def _by_octave(pair: torch.Tensor) -> torch.Tensor:
    """For each octave of the magnitudes, the largest error and the number of elements."""
    lanes = min(_LANES, max(pair.shape[1] // 1024, 1))  # So that a GPU's threads do not all update one address.
    error, magnitude = torch.nn.functional.pad(pair.float(), (0, -pair.shape[1] % lanes)).view(2, -1, lanes)
    octave = _octave(magnitude)
    worst = error.new_zeros(OCTAVES, lanes).scatter_reduce_(0, octave.long(), error, "amax").amax(1)
    return torch.stack([worst, octave.float().histc(OCTAVES, 0, OCTAVES)]).double()


def _in_chunks(values: torch.Tensor, centre: torch.Tensor, tile: int) -> tuple[torch.Tensor, ...]:
    """What `in_one_pass` gives, for any device and dtype."""
    step = _CHUNK // tile * tile
    peaks, octaves, squares = [], [], centre.new_zeros(2, dtype=torch.float64)
    for chunk in zip(values.split(step), centre.split(step), strict=True):
        pair = torch.stack(_errors(*chunk))
        squares += torch.linalg.vector_norm(pair, dim=1) ** 2
        octaves.append(_by_octave(pair))
        if missing := -pair.shape[1] % tile:
            pair = torch.nn.functional.pad(pair, (0, missing))
        peaks.append(pair.view(2, -1, tile).amax(2))
    worst, counts = torch.stack(octaves, dim=1)
    return *torch.cat(peaks, dim=1), squares, worst.amax(0), counts.sum(0)


@dataclass(frozen=True)
class Deviation:
    peak: torch.Tensor  # Per tile, the largest error.
    scale: torch.Tensor  # Per tile, the largest expected magnitude.
    rms: float
    rms_scale: float
    octave_peak: torch.Tensor  # Per octave of the expected magnitude, the largest error,
    octave_count: torch.Tensor  # and the number of elements. Both are on the host.

    @classmethod
    def measure(cls, values: torch.Tensor, centre: torch.Tensor) -> "Deviation":
        flat = values.reshape(-1), centre.reshape(-1), _tile_length(centre)
        if centre.is_cuda and is_real(values) and is_real(centre):
            from kernel_contract.numerics.deviation_kernel import in_one_pass  # A judge on the CPU needs no Triton.

            peak, scale, squares, worst, counts = in_one_pass(*flat, OCTAVES)
        else:
            peak, scale, squares, worst, counts = _in_chunks(*flat)
        parts = [(squares / centre.numel()).sqrt(), worst, counts]
        parts += [peak, scale] * (len(peak) <= _MOST_TILES_ON_HOST)
        overall, worst, counts, *tiles = torch.cat(parts).cpu().split(list(map(len, parts)))
        peak, scale = tiles or (peak, scale)
        return cls(peak, scale, float(overall[0]), float(overall[1]), worst, counts)

    @property
    def far(self) -> bool:
        return self.rms > 0.1 * self.rms_scale

    @property
    def lowest_octave(self) -> int:
        """Elements below it count as being in it."""
        below = self.octave_count[1:].cumsum(0)
        total = float(below[-1])
        enough = below >= min(total, max(_SMALLEST, total / _SMALLEST))
        enough[:-_GAP] |= (below[:-_GAP] >= _GAP) & (below[_GAP:] == below[:-_GAP])
        return 1 + int(enough.byte().argmax())


@dataclass(frozen=True)
class Excess:
    ratio: float  # The error over what is allowed.
    tile: int | None = None
    octave: int | None = None


class Tolerance:
    """What honest runs were seen to do. It starts at a few roundings of the result, and only ever widens.

    With `own_scale`, an element is also held to the honest errors of those that are no more than 4 times as large.
    """

    def __init__(self, precision: Precision, *, subnormal: bool = False, own_scale: bool = True) -> None:
        self._relative_floor = precision.multiple * precision.step
        # Flushing fp32 subnormals to zero has a gate of its own, and counts nowhere else.
        flush = 0.0 if subnormal else torch.finfo(precision.accumulator).tiny
        self._absolute_floor = precision.multiple * max(precision.subnormal_step, flush)
        self._peak = self._relative_peak = self._rms = 0.0
        self._octave_peak = torch.zeros(OCTAVES, dtype=torch.float64)
        self._own_scale = own_scale and not subnormal
        self._random_runs: list[float] = []

    def plainly_met(self, values: torch.Tensor, centre: torch.Tensor) -> Flag:
        """Whether each element is within a few roundings of its own size. Then there is no excess to measure."""
        return within_roundings(values, centre, self._relative_floor)

    def widen(self, honest: Deviation, *, factor: float = 1.0, random: bool = False) -> None:
        relative = (honest.peak / honest.scale).nan_to_num_(0, math.inf)
        peak, relative_peak = torch.stack([honest.peak.max(), relative.max()]).tolist()
        self._peak = max(self._peak, factor * peak)
        self._relative_peak = max(self._relative_peak, factor * relative_peak)
        self._rms = max(self._rms, factor * honest.rms)
        self._octave_peak = torch.maximum(self._octave_peak, factor * honest.octave_peak)
        if random:
            self._random_runs.append(honest.rms)

    def at_least(self, share: float) -> "Tolerance":
        """If its runs were on this share of the elements, the least that runs on all would give."""
        least = copy(self)
        least._rms, least._random_runs = self._rms * math.sqrt(share), []
        return least

    @property
    def _spread(self) -> float:
        low, high = min(self._random_runs, default=0.0), max(self._random_runs, default=0.0)
        return 1.0 if high == 0 else high / max(low, high / _MAX_SPREAD)

    def excess(self, found: Deviation) -> Excess | None:
        """The worst place, or None if all is within bounds."""
        by_scale = (found.scale * self._relative_peak).nan_to_num_(self._peak, self._peak)
        honest = by_scale.clamp_(self._peak * _TIGHTEST_TILE, self._peak) * (_PEAK_MARGIN * self._spread)
        ratio, tile = (found.peak / (honest + self._relative_floor * found.scale + self._absolute_floor)).max(0)
        overall = found.rms / (self._rms * self._spread + self._relative_floor * found.rms_scale + self._absolute_floor)
        if (worst := max(float(ratio), overall)) > 1:
            return Excess(worst, tile=int(tile))
        return self._excess_at_own_scale(found) if self._own_scale else None

    def _excess_at_own_scale(self, found: Deviation) -> Excess | None:
        octaves = torch.arange(OCTAVES).clamp_(min=found.lowest_octave)
        honest = self._octave_peak.cummax(0).values[(octaves + 1).clamp_(max=OCTAVES - 1)] * self._spread
        floor = self._relative_floor * (octaves - 126).double().exp2_() + self._absolute_floor
        ratios = found.octave_peak / (_OCTAVE_MARGIN * (honest + floor) + _UNDERFLOW)
        ratio, octave = ratios[:-1].nan_to_num(0, math.inf).max(0)  # The last holds what fp32 cannot.
        return Excess(float(ratio), octave=int(octave)) if ratio > 1 else None


def worst_element(values: torch.Tensor, centre: torch.Tensor, excess: Excess) -> int:
    """The flat position of the largest error in the tile or the octave."""
    length = _CHUNK if excess.tile is None else _tile_length(centre)
    worst = []
    for start in range(0, centre.numel(), length) if excess.tile is None else [excess.tile * length]:
        error, magnitude = _errors(values.reshape(-1)[start:][:length], centre.reshape(-1)[start:][:length])
        if excess.octave is not None:
            error *= _octave(magnitude) == excess.octave
        size, position = error.nan_to_num(0, math.inf).max(0)
        worst.append((float(size), start + int(position)))
    return max(worst)[1]
