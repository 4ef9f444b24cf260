"""Runs that can be compared, read as entrants over common tasks."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kernel_contract.reporting.attempts import RunAttempts, read_attempts
from kernel_contract.reporting.conditions import common_conditions, refuse_other_customs
from kernel_contract.reporting.entrant import Entrant, entrants_of
from kernel_contract.reporting.task_facts import TaskFacts
from kernel_contract.runs.folder import Run
from kernel_contract.runs.records import RunError
from kernel_contract.tasks.catalog import natural_order

Selection = Mapping[str, Collection[object]]  # By facet. Empty means all.


@dataclass(frozen=True)
class Contest:
    runs: list[RunAttempts]
    entrants: list[Entrant]
    tasks: dict[str, TaskFacts]  # By key, in the order of their names.
    conditions: dict[str, str]

    @property
    def timed(self) -> bool:
        return any(run.timed for run in self.runs)

    def digests(self, *, gold: bool) -> list[str]:
        return [digest for digest, task in self.tasks.items() if (task.split == "gold") == gold]

    @property
    def only_gold(self) -> bool:
        """Otherwise gold tasks are in no rank and no plot."""
        return not self.digests(gold=False)

    def select(self, selection: Selection) -> "Contest":
        tasks = self.tasks
        for facet, wanted in selection.items():
            known = {getattr(task, facet) for task in self.tasks.values()} - {None}
            if unknown := {*wanted} - known:
                choices = ", ".join(map(str, sorted(known))) or "none"
                raise RunError(f"no task of these runs has {facet} {min(map(str, unknown))}; they have: {choices}")
            tasks = {digest: task for digest, task in tasks.items() if not wanted or getattr(task, facet) in wanted}
        if not tasks:
            raise RunError("no task of these runs has this level, family and split together")
        return replace(self, tasks=tasks)


def read_contest(runs: Sequence[Run], *, mixed: bool = False, turns: int | None = None, join: bool = True) -> Contest:
    """`mixed` lets `custom` differ. Episodes are cut to `turns`."""
    read = read_attempts(runs)
    if not mixed:
        refuse_other_customs(read)
    conditions, entrants = common_conditions(read), [entrant for run in read for entrant in entrants_of(run, turns)]
    if not entrants:
        raise RunError("; ".join(["these runs hold no sample with a task", *(c for r in runs for c in r.complaints)]))
    entrants = _joined(entrants) if join else entrants
    models = Counter(entrant.model for entrant in entrants)
    for entrant in entrants:
        held_by = ", ".join(run.name for run in entrant.runs)
        entrant.label = f"{entrant.model} ({held_by})" if models[entrant.model] > 1 else entrant.model
    tasks = {digest: task for run in reversed(read) for digest, task in run.tasks.items()}
    return Contest(read, entrants, dict(sorted(tasks.items(), key=lambda t: natural_order(t[1].name))), conditions)


def _joined(entrants: list[Entrant]) -> list[Entrant]:
    """One model's runs over different tasks, such as its gold run, unless their budgets differ."""
    joined: dict[object, list[Entrant]] = {}
    for entrant in entrants:
        alike = joined.setdefault((entrant.model, entrant.inferred or entrant.budget), [])
        if first := next((each for each in alike if not each.attempts.keys() & entrant.attempts.keys()), None):
            first.budget = max(first.budget, entrant.budget, key=lambda budget: budget.turns or 0)
            first.runs += entrant.runs
            first.attempts |= entrant.attempts
            first.owed |= entrant.owed
            first.without_task += entrant.without_task
        else:
            alike.append(entrant)
    return [entrant for alike in joined.values() for entrant in alike]
