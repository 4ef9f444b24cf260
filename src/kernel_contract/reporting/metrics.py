"""An entrant's scores. Each is a mean over tasks."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from pydantic import BaseModel

from kernel_contract.reporting.attempts import Result
from kernel_contract.reporting.entrant import Entrant
from kernel_contract.reporting.intervals import Estimate, geometric_mean, mean_over_tasks

Test = Callable[[Result], object]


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


def passes(result: Result) -> bool:
    return result.passed


def accepted(result: Result) -> bool:
    return result.loose


def faster(p: float, speedup: str = "speedup") -> Test:
    return lambda result: result.passed and (getattr(result, speedup) or 0) > p


def shares(entrant: Entrant, tasks: Sequence[str], test: Test, *, gold: bool) -> list[float]:
    """For each task. Attempts that are owed and absent are failures."""
    return [count / entrant.owes(gold=gold) for count in entrant.counts(tasks, test)]


def scores(
    entrant: Entrant, tasks: Sequence[str], ks: Sequence[int], ps: Sequence[float], *, gold: bool, timed: bool
) -> Scores:
    n, results = entrant.owes(gold=gold), [attempt.counted for attempt in entrant.on(tasks)]
    of_each = ([a.counted.speedup for a in entrant.on([task]) if a.counted.passed] for task in tasks)
    logs = [fmean(each) for found in of_each if (each := [math.log(speedup) for speedup in found if speedup])]

    def at_each_k(test: Test) -> dict[int, Estimate | None]:
        counts = entrant.counts(tasks, test)
        return {k: mean_over_tasks([pass_at(k, n, c) for c in counts]) if k <= n else None for k in ks}

    def fast(speedup: str) -> dict[str, Estimate | None]:
        known = timed and all(getattr(result, speedup) for result in results if result.passed and result.speedup)
        return {
            f"{p:g}": mean_over_tasks(shares(entrant, tasks, faster(p, speedup), gold=gold)) if known else None
            for p in ps
        }

    return Scores(
        samples_per_task=n,
        missing=n * len(tasks) - sum(result.present for result in results),
        unscored=sum(result.outcome == "unscored" for result in results),
        contract=at_each_k(passes),
        loose=at_each_k(accepted),
        fast=fast("speedup"),
        fast_over_eager=fast("over_eager"),
        geomean_speedup=geometric_mean(logs) if logs else None,
        timed_tasks=len(logs),
    )
