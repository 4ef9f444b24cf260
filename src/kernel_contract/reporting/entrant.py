"""One row of a leaderboard: a model's attempts under one budget."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernel_contract.core.errors import shorten
from kernel_contract.reporting.attempts import Attempt, Result, RunAttempts
from kernel_contract.runs.records import RunError


def counted(number: int, unit: str) -> str:
    return f"{number:,} {unit}{'s' * (number != 1)}"


class Budget(NamedTuple):
    turns: int | None  # None if they are not known.
    checks: int | None = None  # If it had tools.

    def __str__(self) -> str:
        counts = (self.turns, "turn"), (self.checks, "check")
        return " and ".join(counted(n, unit) for n, unit in counts if n) or "the best of an unknown number of turns"


@dataclass(eq=False)
class Entrant:
    model: str
    budget: Budget
    runs: list[RunAttempts]
    attempts: dict[str, list[Attempt]]  # By task.
    owed: Counter[bool]  # Attempts on each task, by whether it is gold: the most that it has or planned for one.
    without_task: int
    inferred: bool  # Its turns are only the most that it was seen to take.
    label: str = ""  # Unlike any other entrant's.

    def owes(self, *, gold: bool) -> int:
        return self.owed[gold] or 1

    def on(self, tasks: Iterable[str]) -> Iterator[Attempt]:
        return (attempt for task in tasks for attempt in self.attempts.get(task, ()))

    def counts(self, tasks: Iterable[str], hit: Callable[[Result], object]) -> list[int]:
        return [sum(bool(hit(attempt.counted)) for attempt in self.attempts.get(task, ())) for task in tasks]

    @property
    def sampling(self) -> list[dict[str, Any]]:
        """Of each run that records them, the settings that are not the defaults."""
        found = []
        for manifest in (run.manifest for run in self.runs if run.manifest):
            source = manifest.source
            if source.get("command") == "run":
                given = {name: source.get(name) for name in ("agent", "temperature", "max_tokens")}
                given |= (source.get("extra") or {}) | {"stop_on_pass": manifest.episodes.get("stop_on_pass")}
                found.append({name: value for name, value in given.items() if value is not None})
        return list({json.dumps(each, sort_keys=True): each for each in found}.values())


def entrants_of(run: RunAttempts, most_turns: int | None) -> Iterator[Entrant]:
    # A row too damaged to name its model is shown with the run's first.
    unclaimed = sum(count for name, count in run.without_task.items() if name not in run.models)
    for model, found in run.models.items():
        attempts, label = dict(found), model or run.name
        stated, everything = _stated(run), [attempt for each in attempts.values() for attempt in each]
        budget = stated or Budget(max([1, *(attempt.results[-1].turn for attempt in everything)]))
        if most_turns and not stated and everything and all(attempt.counted.passed for attempt in everything):
            budget = Budget(max(most_turns, budget.turns or 0))  # It would have used no more.
        if most_turns and budget.turns and budget.turns > most_turns and not budget.checks:
            if late := next((attempt for attempt in everything if attempt.results[0].turn > most_turns), None):
                raise RunError(
                    f"{shorten(label, 100)} cannot be cut to {Budget(most_turns)}: {run.name} holds turn "
                    f"{late.results[0].turn} of an episode without those before it. Score conversations with "
                    "--turns all, and give the rows of an episode one id"
                )
            attempts = {task: [attempt.within(most_turns) for attempt in each] for task, each in attempts.items()}
            budget = Budget(most_turns)
        owed = Counter[bool]()
        for task, each in attempts.items():
            gold = run.tasks[task].split == "gold"
            owed[gold] = max(owed[gold], len(each), run.planned[model, task])
            for attempt in each if stated and not budget.checks else ():
                attempt.owe(budget.turns or 0)
        yield Entrant(label, budget, [run], attempts, owed, run.without_task[model] + unclaimed, not stated)
        unclaimed = 0


def _stated(run: RunAttempts) -> Budget | None:
    """Samples from a file have none."""
    if (manifest := run.manifest) and manifest.source.get("command") in ("run", "mcp"):
        return Budget(manifest.source.get("turns"), manifest.episodes.get("budget"))
    return Budget(None) if manifest and manifest.source.get("turns") == "best" else None
