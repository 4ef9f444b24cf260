"""One row of a leaderboard: a model's attempts under one budget."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernel_contract.core.errors import shorten
from kernel_contract.reporting.attempts import Attempt, Result, RunAttempts
from kernel_contract.runs.records import RunError


class Budget(NamedTuple):
    turns: int | None  # None if an agent of the user's own has counted them.
    checks: int | None = None  # If it had tools.

    def __str__(self) -> str:
        counts = (self.turns, "turn"), (self.checks, "check")
        return " and ".join(f"{count} {unit}{'s' * (count > 1)}" for count, unit in counts if count) or "no turn"


@dataclass(eq=False)
class Entrant:
    model: str
    budget: Budget
    runs: list[RunAttempts]
    attempts: dict[str, list[Attempt]]  # By task.
    owed: Counter[bool]  # Attempts on each task, by whether it is gold: the most that it has or planned for one.
    without_task: int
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
            elif source.get("turns") == "best":
                found.append({"reply": "the file's best"})
        return list({json.dumps(each, sort_keys=True): each for each in found}.values())


def entrants_of(run: RunAttempts, most_turns: int | None) -> Iterator[Entrant]:
    # A row too damaged to name its model is shown with the run's first.
    unclaimed = sum(count for name, count in run.without_task.items() if name not in run.models)
    for model, found in run.models.items():
        attempts, label = dict(found), model or run.name
        budget = _budget(run, attempts)
        if most_turns and budget.turns and budget.turns > most_turns and not budget.checks:
            if late := next((a for each in attempts.values() for a in each if a.results[0].turn > most_turns), None):
                raise RunError(
                    f"{shorten(label, 100)} cannot be cut to {Budget(most_turns)}: {run.name} holds turn "
                    f"{late.results[0].turn} of an episode without those before it. Score its samples with --turns all"
                )
            attempts = {task: [attempt.within(most_turns) for attempt in each] for task, each in attempts.items()}
            budget = Budget(most_turns)
        owed = Counter[bool]()
        for task, each in attempts.items():
            gold = run.tasks[task].split == "gold"
            owed[gold] = max(owed[gold], len(each), run.planned[model, task])
        yield Entrant(label, budget, [run], attempts, owed, run.without_task[model] + unclaimed)
        unclaimed = 0


def _budget(run: RunAttempts, attempts: dict[str, list[Attempt]]) -> Budget:
    """Samples from a file have no stated budget, so theirs is the latest turn among them."""
    if (manifest := run.manifest) and manifest.source.get("command") in ("run", "mcp"):
        return Budget(manifest.source.get("turns"), manifest.episodes.get("budget"))
    return Budget(max([1, *(attempt.results[-1].turn for each in attempts.values() for attempt in each)]))
