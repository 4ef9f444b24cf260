"""Each metric is a mean over tasks, so that its interval can come from resampling them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import BaseModel

_RESAMPLES = 2000


@dataclass(slots=True)
class Tally:
    """One model's attempts on one task."""

    attempts: int = 0
    present: int = 0
    passed: int = 0
    loose: int = 0
    unscored: int = 0
    speedups: list[float] = field(default_factory=list)  # Of the passes.
    over_eager: list[float] = field(default_factory=list)


class Estimate(BaseModel):
    value: float
    low: float
    high: float
    unit: Literal["share", "ratio"] = "share"

    @property
    def point(self) -> str:
        return f"{100 * self.value:.1f}%" if self.unit == "share" else f"{self.value:.2f}x"

    @property
    def interval(self) -> str:
        if self.unit == "share":
            return f"[{100 * self.low:.1f}, {100 * self.high:.1f}]"
        return f"[{self.low:.2f}, {self.high:.2f}]"

    def __str__(self) -> str:
        return f"{self.point} {self.interval}"


class Scores(BaseModel):
    """A metric that is undefined is None."""

    samples_per_task: int
    missing: int
    unscored: int
    contract: dict[int, Estimate | None]  # pass@k
    loose: dict[int, Estimate | None]
    fast: dict[str, Estimate | None]
    geomean_speedup: Estimate | None
    timed_tasks: int
    fast_over_eager: dict[str, Estimate | None] = {}  # As published figures count it.


def pass_at(k: int, n: int, c: int) -> float:
    """The chance that k of n samples, of which c are right, include a right one. Needs n >= k."""
    return 1 - math.comb(n - c, k) / math.comb(n, k)


def mean_over_tasks(values: Sequence[float]) -> Estimate:
    """With a 95% percentile bootstrap interval. Resampling counts of equal values gives the same law, for less."""
    distinct, counts = np.unique(values, return_counts=True)
    generator = np.random.default_rng(0)
    means = [generator.multinomial(len(values), counts / len(values)) @ distinct for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975]) / len(values)
    return Estimate(value=math.fsum(values) / len(values), low=low, high=high)


def scores(tallies: Sequence[Tally], ks: Sequence[int], ps: Sequence[float], *, timed: bool) -> Scores:
    """Every task owes as many samples as the one with the most. Those that are absent are failures."""
    n = max(tally.attempts for tally in tallies)
    logs = [math.fsum(map(math.log, tally.speedups)) / len(tally.speedups) for tally in tallies if tally.speedups]
    geomean = None
    if logs:
        mean = mean_over_tasks(logs)
        geomean = Estimate(value=math.exp(mean.value), low=math.exp(mean.low), high=math.exp(mean.high), unit="ratio")

    def passes(counts: list[int]) -> dict[int, Estimate | None]:
        return {k: mean_over_tasks([pass_at(k, n, c) for c in counts]) if k <= n else None for k in ks}

    def fast(speedups: list[list[float]]) -> dict[str, Estimate | None]:
        known = timed and list(map(len, speedups)) == [len(tally.speedups) for tally in tallies]
        shares = {p: [sum(s > p for s in found) / n for found in speedups] for p in ps}
        return {f"{p:g}": mean_over_tasks(values) if known else None for p, values in shares.items()}

    return Scores(
        samples_per_task=n,
        missing=sum(n - tally.present for tally in tallies),
        unscored=sum(tally.unscored for tally in tallies),
        contract=passes([tally.passed for tally in tallies]),
        loose=passes([tally.loose for tally in tallies]),
        fast=fast([tally.speedups for tally in tallies]),
        fast_over_eager=fast([tally.over_eager for tally in tallies]),
        geomean_speedup=geomean,
        timed_tasks=len(logs),
    )
