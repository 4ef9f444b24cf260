"""One attempt at a task, over many turns. The environment, `kcontract run`, the tools and the trainers play this."""

import ast
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, get_args

from kernel_contract.core.best import Best, Pay
from kernel_contract.core.candidate import extract, parse
from kernel_contract.core.errors import Refused
from kernel_contract.core.verdict import GATE_TITLES, Verdict
from kernel_contract.env.feedback import feedback
from kernel_contract.tasks.catalog import TaskLike
from kernel_contract.verifier.public import Verifier

RETRIES = 2


@dataclass(frozen=True)
class Rules:
    max_turns: int = 1
    stop_on_pass: bool = True
    pay: Pay = "own"

    def __post_init__(self) -> None:
        if self.max_turns < 1:
            raise ValueError(f"max_turns must be at least 1, not {self.max_turns}")
        if self.pay not in get_args(Pay):
            raise ValueError(f'pay must be "own" or "gain", not {self.pay!r}')

    def end(self, outcome: str, turn: int) -> bool:
        return turn >= self.max_turns or (self.stop_on_pass and outcome == "pass")


class Step(NamedTuple):
    verdict: Verdict
    paid: float | None  # None if it is unscored.
    feedback: str
    last: bool


class Episode:
    def __init__(self, verifier: Verifier, task: TaskLike, seed: int, rules: Rules) -> None:
        self.task, self.rules, self.best = task, rules, Best()
        self.verdicts: list[Verdict] = []  # Of each turn. An unscored step is none.
        self.best_reply: str | None = None
        self._verifier, self._seed = verifier, seed
        self._passes: dict[str, Verdict] = {}

    @property
    def over(self) -> bool:
        return bool(self.verdicts) and self.rules.end(self.verdicts[-1].outcome, len(self.verdicts))

    def judge(self, reply: str, *, insist: bool = False) -> Verdict:
        """A kernel that has passed is not timed again. With `insist`, one that is unscored gets more chances."""
        forms = (reply, _code(reply)) if self._passes and isinstance(reply, str) else ()
        known = next((self._passes[form] for form in forms if form in self._passes), None)
        verdict = known or self._verifier.verify(self.task, reply, seed=self._seed)
        for _ in range(RETRIES * insist):
            verdict = self.judge(reply) if verdict.reward is None else verdict
        return verdict

    def take(self, reply: str, verdict: Verdict) -> Step:
        """Count a verdict, be it new or stored."""
        paid = self.best.take(verdict, self.rules.pay)
        if paid is not None:
            self.verdicts.append(verdict)
        if verdict.outcome == "pass":  # A user's own gate may read its comments.
            self._passes.setdefault(reply if verdict.gates.keys() - GATE_TITLES else _code(reply), verdict)
        if verdict is self.best.verdict:
            self.best_reply = reply
        text = feedback(verdict)
        if verdict.outcome == "pass" and not self.over:
            text += "\nNow make it faster. The whole contract must still hold."
        return Step(verdict, paid, text, self.over or paid is None)

    def step(self, reply: str, *, insist: bool = False) -> Step:
        return self.take(reply, self.judge(reply, insist=insist))


def _code(reply: str) -> str:
    """Without comments, spacing and the prose around it."""
    with suppress(Refused, RecursionError):
        found = extract(reply)
        return ast.dump(parse(found.source)) + repr(found.code)
    return reply
