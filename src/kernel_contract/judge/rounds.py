"""From rounds of timed calls to one time for each side."""

import statistics
from dataclasses import dataclass

from kernel_contract.core.verdict import Timing

_LEAST_ROUNDS, _MOST_ROUNDS, _SLOW_SECONDS, _AGREEMENT = 3, 25, 0.1, 0.01
_SECONDS_TO_SETTLE = 5  # A slow oracle makes every round long, and the other judges are waiting.
_HOPELESS_FACTOR = 10
_MIN_NOISE, _MIN_NOISE_SECONDS = 0.02, 5e-7
# What the judge's clock forgives in a round: scheduling, and a share of the overhead that it cannot see into.
_SLACK_SECONDS, _SLACK_SHARE = 5e-4, 0.25
# The baseline beside a frozen candidate may be this much slower than with the candidate gone.
_NEIGHBOUR_ALLOWANCE = 1.15


@dataclass(frozen=True)
class Round:
    seconds: list[float]  # Per call, by the runner's clock.
    wall: float  # The whole round, by the judge's.

    @property
    def counted(self) -> list[float]:
        """The first call finds the host cold, and counts only if it is the only one."""
        return self.seconds[1:] or self.seconds


def typical(rounds: list[Round]) -> float:
    return statistics.median(seconds for each in rounds for seconds in each.counted)


def hopeless(ours: list[Round], theirs: list[Round]) -> bool:
    """So slow by both clocks that no shortcut has paid, and more rounds would only hold others up."""
    limit = max(_SLOW_SECONDS, _HOPELESS_FACTOR * max(each.wall for each in ours))
    return all(min(each.wall, *each.seconds) > limit for each in theirs)


def settled(ours: list[Round], theirs: list[Round], elapsed: float) -> bool:
    """Whether there are rounds enough: on each side, most agree with the median, and at least three.

    `elapsed` is the seconds that they have taken, with their checks.
    """
    if len(ours) < _LEAST_ROUNDS:
        return False

    def agreeing(rounds: list[Round]) -> int:
        medians = [statistics.median(each.counted) for each in rounds]
        middle = statistics.median(medians)
        return sum(abs(value - middle) <= max(_AGREEMENT * middle, _MIN_NOISE_SECONDS) for value in medians)

    slow = elapsed > _SECONDS_TO_SETTLE or any(min(r.wall for r in side) > _SLOW_SECONDS for side in (ours, theirs))
    wanted = max(_LEAST_ROUNDS, len(ours) // 2 + 1)
    return slow or len(ours) >= _MOST_ROUNDS or min(agreeing(ours), agreeing(theirs)) >= wanted


def by_our_clock(ours: list[Round], theirs: list[Round]) -> tuple[float, float]:
    """The least and the most that a candidate's call takes, whatever its runner says."""
    overhead = statistics.median(each.wall - sum(each.seconds) for each in ours)
    spent, slack = min(each.wall for each in theirs) - overhead, overhead * _SLACK_SHARE + _SLACK_SECONDS
    return (spent - slack) / len(ours[0].seconds), (spent + slack) / len(ours[0].seconds)


def summarise(kind: str, ours: list[Round], theirs: list[Round], alone: float, floor: float) -> Timing:
    """`ours` are the baseline's rounds and `theirs` the candidate's. `alone` is the baseline with no candidate."""
    bound, _ = by_our_clock(ours, theirs)
    candidate = max(typical(theirs), bound, floor)
    baseline = min(typical(ours), alone * _NEIGHBOUR_ALLOWANCE)
    # From the baseline alone: a candidate must not be able to excuse its slowness by being erratic.
    medians = [statistics.median(each.counted) for each in ours]
    spread = statistics.median(abs(value / statistics.median(medians) - 1) for value in medians)
    return Timing(
        baseline=kind,
        baseline_ms=baseline * 1e3,
        candidate_ms=candidate * 1e3,
        noise=min(max(_MIN_NOISE, _MIN_NOISE_SECONDS / baseline, 3 * spread), 0.2),
        calls=sum(len(each.counted) for each in theirs),
    )
