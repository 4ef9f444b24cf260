"""95% intervals of means over tasks. A task's value comes from its samples, so its spread holds their noise too."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from pydantic import BaseModel

_DRAWS, _TAIL = 4000, 0.025
_LEAST_SPREAD = math.log(2)


class Estimate(BaseModel):
    value: float
    low: float
    high: float
    unit: Literal["share", "ratio", "change"] = "share"

    @property
    def point(self) -> str:
        forms = {"share": f"{100 * self.value:.1f}%", "ratio": f"{self.value:.2f}x"}
        return forms.get(self.unit, f"{100 * self.value:+.1f}")

    @property
    def interval(self) -> str:
        """Rounded outwards."""
        scale, digits = (1, 2) if self.unit == "ratio" else (100, 1)
        low, high = (round(end * scale * 10**digits, 6) for end in (self.low, self.high))
        return f"[{math.floor(low) / 10**digits:.{digits}f}, {math.ceil(high) / 10**digits:.{digits}f}]"

    def __str__(self) -> str:
        return f"{self.point} {self.interval}"


@lru_cache(maxsize=4096)
def _bounds(distinct: tuple[float, ...], counts: tuple[int, ...], least: float) -> tuple[float, float]:
    """Gaffke's bounds: a Bayesian bootstrap, with one more task at the worst value or at the best.

    For one sample a task they are Clopper and Pearson's. A plain bootstrap of five equal values would have no width.
    """
    weights = np.random.default_rng(0).standard_gamma([*counts, 1], (_DRAWS, len(counts) + 1))
    weights /= weights.sum(1, keepdims=True)
    seen, unseen = weights[:, :-1] @ distinct, weights[:, -1]
    return float(np.quantile(seen + least * unseen, _TAIL)), float(np.quantile(seen + unseen, 1 - _TAIL))


def _bounded_mean(values: np.ndarray, least: float) -> tuple[float, float, float]:
    distinct, counts = np.unique(values.round(12), return_counts=True)
    mean, (low, high) = math.fsum(values) / len(values), _bounds(tuple(distinct), tuple(counts), least)
    return mean, max(min(low, mean), least), min(max(high, mean), 1)


def mean_over_tasks(values: Sequence[float]) -> Estimate:
    """Of shares."""
    mean, low, high = _bounded_mean(np.asarray(values, float), 0)
    return Estimate(value=mean, low=low, high=high)


def paired_change(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """Of shares on the same tasks. Swapping them mirrors it exactly."""
    changes = np.subtract(after, before, dtype=float)
    if math.fsum(changes) < 0:
        mean, low, high = _bounded_mean(-changes, -1)
        return Estimate(value=-mean, low=-high, high=-low, unit="change")
    mean, low, high = _bounded_mean(changes, -1)
    return Estimate(value=mean, low=low, high=high, unit="change")


def _student(freedom: int) -> float:
    """The quantile. With t = sqrt(freedom) tan(angle), the angle's density is cos(angle) ** (freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 4097)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(1 - 2 * _TAIL, mass / mass[-1], edges[1:]))


def geometric_mean(logs: Sequence[float]) -> Estimate:
    """Student's interval. Its sum of squares has one more term, of a factor of two, so equal values have a width."""
    mean, freedom = math.fsum(logs) / len(logs), max(len(logs) - 1, 1)
    variance = (math.fsum((each - mean) ** 2 for each in logs) + _LEAST_SPREAD**2) / freedom
    half = _student(min(freedom, 1000)) * math.sqrt(variance / len(logs))
    return Estimate(value=math.exp(mean), low=math.exp(mean - half), high=math.exp(mean + half), unit="ratio")
