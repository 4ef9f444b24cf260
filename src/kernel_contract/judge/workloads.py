"""One timing for a task that is timed at several shapes, and SOL-ExecBench's score for them."""

from statistics import fmean, geometric_mean

from kernel_contract.core.verdict import Timing


def combined(timings: list[Timing]) -> Timing:
    """Geometric means, so that each shape counts alike. A time under its floor makes up for no other."""
    if len(timings) == 1:
        return timings[0]

    def mean(field: str) -> float | None:
        values = [getattr(timing, field) for timing in timings]
        return geometric_mean(values) if all(values) else None

    return Timing(
        baseline=" or ".join(sorted({timing.baseline for timing in timings})),
        baseline_ms=geometric_mean(timing.baseline_ms for timing in timings),
        candidate_ms=geometric_mean(map(_paid, timings)),
        noise=fmean(timing.noise for timing in timings),
        calls=sum(timing.calls for timing in timings),
        eager_ms=mean("eager_ms"),
        floor_ms=mean("floor_ms"),
    )


def sol_score(timings: list[Timing]) -> float:
    """The mean of 1 / (1 + (t - floor) / (baseline - floor)): a half at the baseline, and 1 at the floor."""
    floors = [timing.floor_ms or 0 for timing in timings]
    return fmean(
        1 / (1 + (_paid(t) - floor) / (t.baseline_ms - floor)) for t, floor in zip(timings, floors, strict=True)
    )


def _paid(timing: Timing) -> float:
    return max(timing.candidate_ms, timing.floor_ms or 0)
