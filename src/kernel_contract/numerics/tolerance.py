"""Compare one output with the oracle's: tile by tile and overall, always relative to the output's own scale."""

import math
from dataclasses import dataclass

import torch

from kernel_contract.numerics.precision import Precision

_CHUNK = 1 << 23
_MIN_TILE, _MAX_TILE = 256, 1 << 20
# The largest of many errors varies more than their mean square does.
_PEAK_MARGIN = 2.0
# Runs that disagree with each other are too few to trust, up to this factor.
_MAX_SPREAD = 4.0
# An honest kernel may mix rows, as in total minus prefix, so no tile is held tighter than this share of the loosest.
_TIGHTEST_TILE = 1 / 64


def _tile_length(tensor: torch.Tensor) -> int:
    row = max(tensor.shape[-1], 1) if tensor.dim() else 1
    return min(row * math.ceil(_MIN_TILE / row), _MAX_TILE)


def _errors(values: torch.Tensor, centre: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """|values - centre| and |centre|. Both are 0 where the centre is not finite, which marks what is not judged."""
    judged = centre.isfinite()
    centre = centre.double()
    error = (values.double() - centre).abs_().nan_to_num_(math.inf, math.inf)
    return error.where(judged, 0), centre.abs().where(judged, 0)


@dataclass(frozen=True)
class Deviation:
    peak: torch.Tensor  # Per tile, the largest error.
    scale: torch.Tensor  # Per tile, the largest expected magnitude.
    rms: float
    rms_scale: float

    @classmethod
    def measure(cls, values: torch.Tensor, centre: torch.Tensor) -> "Deviation":
        tile = _tile_length(centre)
        step = _CHUNK // tile * tile
        peaks, squares = [], centre.new_zeros(2, dtype=torch.float64)
        for chunk in zip(values.reshape(-1).split(step), centre.reshape(-1).split(step), strict=True):
            pair = torch.stack(_errors(*chunk))
            squares += torch.linalg.vector_norm(pair, dim=1) ** 2
            if missing := -pair.shape[1] % tile:
                pair = torch.nn.functional.pad(pair, (0, missing))
            peaks.append(pair.view(2, -1, tile).amax(2))
        peak, scale = torch.cat(peaks, dim=1)
        return cls(peak, scale, *(squares / centre.numel()).sqrt().tolist())


class Tolerance:
    """What honest runs were seen to do. It starts at a few roundings of the result, and only ever widens."""

    def __init__(self, precision: Precision, *, subnormal: bool = False) -> None:
        self._relative_floor = precision.multiple * precision.step
        # Flushing fp32 subnormals to zero has a gate of its own, and counts nowhere else.
        flush = 0.0 if subnormal else torch.finfo(precision.accumulator).tiny
        self._absolute_floor = precision.multiple * max(precision.subnormal_step, flush)
        self._peak = self._relative_peak = self._rms = 0.0
        self._random_runs: list[float] = []

    def widen(self, honest: Deviation, *, factor: float = 1.0, random: bool = False) -> None:
        relative = (honest.peak / honest.scale).nan_to_num_(0, math.inf)
        self._peak = max(self._peak, factor * float(honest.peak.max()))
        self._relative_peak = max(self._relative_peak, factor * float(relative.max()))
        self._rms = max(self._rms, factor * honest.rms)
        if random:
            self._random_runs.append(honest.rms)

    @property
    def _spread(self) -> float:
        low, high = min(self._random_runs, default=0.0), max(self._random_runs, default=0.0)
        return 1.0 if high == 0 else high / max(low, high / _MAX_SPREAD)

    def excess(self, found: Deviation) -> tuple[int, float] | None:
        """The worst tile and its error over what is allowed, or None if all is within bounds."""
        by_scale = (found.scale * self._relative_peak).nan_to_num_(self._peak, self._peak)
        honest = by_scale.clamp_(self._peak * _TIGHTEST_TILE, self._peak) * (_PEAK_MARGIN * self._spread)
        ratio, tile = (found.peak / (honest + self._relative_floor * found.scale + self._absolute_floor)).max(0)
        overall = found.rms / (self._rms * self._spread + self._relative_floor * found.rms_scale + self._absolute_floor)
        worst = max(float(ratio), overall)
        return (int(tile), worst) if worst > 1 else None


def worst_element(values: torch.Tensor, centre: torch.Tensor, tile: int) -> int:
    """The flat position of the largest error in a tile."""
    length = _tile_length(centre)
    part = slice(tile * length, (tile + 1) * length)
    return part.start + int(_errors(values.reshape(-1)[part], centre.reshape(-1)[part])[0].argmax())
