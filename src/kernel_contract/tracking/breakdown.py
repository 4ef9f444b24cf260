"""What some verdicts say about the policy, as plain numbers that any tracker takes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import get_args

from kernel_contract.core.verdict import Outcome, Verdict

_OUTCOMES = {f"outcome/{name}": name for name in get_args(Outcome)}
_RAN = "gate_failure_when_run/"


def terms(verdict: Verdict) -> dict[str, float]:
    """A verdict's part in each mean that covers it."""
    found: dict[str, float | None] = {key: verdict.outcome == name for key, name in _OUTCOMES.items()}
    if verdict.seconds:
        found |= {"judge/seconds_mean": verdict.seconds, "judge/queue_seconds_mean": verdict.queue_seconds}
    if verdict.outcome != "unscored":
        loose, passed = bool(verdict.loose_pass), verdict.outcome == "pass"
        found |= {
            "accepted/loose": loose,
            "accepted/contract": passed,
            "accepted/gap": loose - passed,
            "reward_mean": verdict.reward or 0.0,
            "speedup_geomean": math.log(verdict.speedup) if verdict.speedup else None,
            "speedup_over_eager_geomean": math.log(verdict.speedup_over_eager) if verdict.speedup_over_eager else None,
            "speed_of_light_mean": verdict.speed_of_light,
            "own_share_mean": verdict.own_share,
            "own_share_of_passes_mean": verdict.own_share if passed else None,
        }
        gates = verdict.gates.items()
        found |= {_RAN + name: gate.status == "fail" for name, gate in gates if gate.status in ("pass", "fail")}
    return {name: value for name, value in found.items() if value is not None}


class Tally:
    """Running sums, so that its size does not grow with the verdicts. A figure that covers none is absent."""

    def __init__(self) -> None:
        self.count = 0
        self._sums, self._counts, self._most = defaultdict[str, float](float), Counter[str](), dict[str, float]()

    def add(self, terms: dict[str, float]) -> None:
        self.count += 1
        self._counts.update(terms.keys())
        for name, value in terms.items():
            self._sums[name] += value
            if name.startswith("judge/"):
                self._most[name] = max(self._most.get(name, 0.0), value)

    def figures(self) -> dict[str, float]:
        found = {}
        for name, total in self._sums.items():
            mean = total / self._counts[name]
            found[name] = math.exp(mean) if name.endswith("_geomean") else mean
            if name.startswith(_RAN):
                found[f"gate_failure/{name.removeprefix(_RAN)}"] = total / self._counts["reward_mean"]
        return found | {f"{name.removesuffix('_mean')}_max": most for name, most in self._most.items()}


def breakdown(verdicts: Iterable[Verdict]) -> dict[str, float]:
    tally = Tally()
    for verdict in verdicts:
        tally.add(terms(verdict))
    return tally.figures()
