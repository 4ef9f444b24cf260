"""The latest failures and the latest tasks, as rows. Users' text is kept here, where it is never part of a key."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from kernel_contract.core.candidate import code_in
from kernel_contract.core.errors import printable, shorten
from kernel_contract.core.verdict import Counterexample
from kernel_contract.tracking.groups import Spread
from kernel_contract.tracking.labelled import Labelled

Row = dict[str, Any]
_MOST_FAILURES, _MOST_TASKS, _MOST_FOR_A_TASK, _MOST_CODE = 500, 1000, 64, 8000


def _text(text: str | None, limit: int = 500) -> str:
    return shorten(text or "", limit)


def _about(sample: Labelled) -> Row:
    return {"split": _text(sample.split), "level": sample.level, "family": _text(sample.family)}


def _code(reply: str) -> str:
    """As it was judged. A reply with none that parses is given as it is, after its reasoning."""
    code = code_in(reply) or reply.rpartition("</think>")[2]
    if len(code) > _MOST_CODE:
        code = f"{code[: _MOST_CODE // 2]}\n[...]\n{code[-_MOST_CODE // 2 :]}"
    return printable(code)


def _told(gate: str, example: Counterexample) -> str:
    where = f", {example.output} at {example.index} is {example.got}, and should be {example.expected}"
    return _text(f"{gate}: on {example.inputs}{'' if example.index is None else where}")


class Failures:
    def __init__(self) -> None:
        self._rows = deque[Row](maxlen=_MOST_FAILURES)
        self.changed = False

    def add(self, number: int, sample: Labelled) -> None:
        if sample.outcome == "pass":
            return
        failed = sample.failures
        examples = [_told(name, gate.counterexample) for name, gate in failed.items() if gate.counterexample]
        row = {
            "sample": number,
            "id": _text(sample.id),
            "task": _text(sample.task),
            "outcome": sample.outcome,
            "gates": " ".join(failed),
            "loose_pass": sample.loose_pass,
            "reason": _text(next((gate.reason for gate in failed.values()), sample.reason)),
            **_about(sample),
            "turn": sample.turn,
            "reward": sample.reward,
            "seed": str(sample.seed),  # A browser would round a large one.
            "counterexample": "\n".join(examples),
            "code": _code(sample.completion),
        }
        self._rows.append(row)
        self.changed = True

    def take(self) -> list[Row]:
        self.changed = False
        return list(self._rows)


class _Result(NamedTuple):
    passed: bool
    loose: bool
    reward: float | None
    speedup: float | None
    own_share: float | None
    seconds: float | None
    gates: tuple[str, ...]


@dataclass
class _Task:
    about: Row
    recent: deque[_Result] = field(default_factory=lambda: deque(maxlen=_MOST_FOR_A_TASK))
    last: int = 0
    no_spread: bool | None = None

    def row(self) -> Row:
        scored = [each for each in self.recent if each.reward is not None]
        speedups = [each.speedup for each in scored if each.speedup]
        gates = Counter(gate for each in scored for gate in each.gates)
        return self.about | {
            "last_sample": self.last,
            "count": len(self.recent),
            "unscored": len(self.recent) - len(scored),
            "contract": _mean(each.passed for each in scored),
            "loose": _mean(each.loose for each in scored),
            "reward_mean": _mean(each.reward for each in scored),
            "speedup_geomean": geometric_mean(speedups) if speedups else None,
            "own_share_mean": _mean(each.own_share for each in scored),
            "seconds_mean": _mean(each.seconds for each in scored),
            "no_spread": self.no_spread,
            "most_failed_gate": max(gates, key=gates.__getitem__, default=""),
        }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


class Tasks:
    def __init__(self) -> None:
        self._tasks = OrderedDict[tuple[str, str | None], _Task]()
        self.changed = False

    def add(self, number: int, sample: Labelled, spread: Spread | None) -> None:
        key = sample.task, sample.task_digest
        task = self._tasks.pop(key, None) or _Task({"task": _text(sample.task), **_about(sample)})
        self._tasks[key], task.last, self.changed = task, number, True
        task.no_spread = spread.none if spread else task.no_spread
        figures = sample.reward, sample.speedup, sample.own_share, sample.seconds or None
        task.recent.append(_Result(sample.outcome == "pass", bool(sample.loose_pass), *figures, tuple(sample.failures)))
        if len(self._tasks) > _MOST_TASKS:
            self._tasks.popitem(last=False)

    def take(self) -> list[Row]:
        self.changed = False
        return [task.row() for task in self._tasks.values()]
