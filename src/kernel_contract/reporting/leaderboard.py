"""Rank the models of several runs, all over the same tasks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from pydantic import BaseModel, Field

from kernel_contract.core.errors import shorten
from kernel_contract.reporting.metrics import Scores, Tally, scores
from kernel_contract.reporting.tallies import RunTallies
from kernel_contract.runs.folder import Run
from kernel_contract.runs.records import RunError


class Standing(BaseModel):
    rank: int = 0
    model: str
    runs: list[str]
    main: Scores | None  # Over every task but the gold ones.
    gold: Scores | None  # None if the model has not tried them.
    unscored: int  # Including rows that name no task.


class Board(BaseModel):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    hardware: str
    profile: str
    tasks: int
    gold_tasks: int
    ks: list[int]
    ps: list[str]
    standings: list[Standing]
    custom: dict[str, dict[str, str]] = {}  # By run, its own gates, reward and prompt.


@dataclass
class _Entrant:
    model: str
    runs: list[str]
    tallies: dict[str, Tally]
    without_task: int


def leaderboard(
    runs: Sequence[Run], ks: Sequence[int] | None = None, ps: Sequence[float] = (1, 2), *, mixed: bool = False
) -> Board:
    """By default k is 1, and the most samples that any model has for a task. `mixed` lets `custom` differ."""
    read = [RunTallies(run) for run in {run.path.resolve(): run for run in runs}.values()]
    if not mixed:
        _refuse_other_customs(read)
    conditions, entrants = _common_conditions(read), _entrants(read)
    if not entrants:
        raise RunError("these runs hold no sample with a task")
    gold = sorted(set().union(*(run.gold for run in read)))
    main = sorted({task for entrant in entrants for task in entrant.tallies} - {*gold})
    most = max((e.tallies[task].attempts for e in entrants for task in main if task in e.tallies), default=1)
    ks, timed = sorted({1, *(ks or [most])}), any(run.timed for run in read)

    def over(tasks: list[str], entrant: _Entrant) -> Scores | None:
        tallies = [entrant.tallies.get(task, Tally(attempts=1)) for task in tasks]
        return scores(tallies, ks, ps, timed=timed) if tasks else None

    names, standings = Counter(entrant.model for entrant in entrants), []
    for entrant in entrants:
        standings.append(
            Standing(
                model=entrant.model + f" ({', '.join(entrant.runs)})" * (names[entrant.model] > 1),
                runs=entrant.runs,
                main=over(main, entrant),
                gold=over(gold, entrant) if entrant.tallies.keys() & gold else None,
                unscored=entrant.without_task + sum(tally.unscored for tally in entrant.tallies.values()),
            )
        )
    standings.sort(key=lambda standing: (_merit(standing), standing.model))
    for standing in standings:
        standing.rank = 1 + sum(_merit(other) < _merit(standing) for other in standings)
    return Board(
        hardware=conditions.get("hardware", "unknown hardware"),
        profile=conditions.get("profile", "unknown"),
        tasks=len(main),
        gold_tasks=len(gold),
        ks=ks,
        ps=list(dict.fromkeys(f"{p:g}" for p in ps)),
        standings=standings,
        custom={run.name: run.custom for run in read if run.custom},
    )


def _merit(standing: Standing) -> list[float]:
    """Lower is better: contract pass@1, then fast_p."""
    scored = standing.main or standing.gold
    estimates = (scored.contract[1], *scored.fast.values()) if scored else ()
    return [-round(estimate.value, 12) for estimate in estimates if estimate]


def _refuse_other_customs(runs: list[RunTallies]) -> None:
    for name in dict.fromkeys(name for run in runs for name in run.custom):
        if len(holders := {run.custom.get(name, "the default"): run.name for run in runs}) > 1:
            found = "; ".join(f"{run} has {value}" for value, run in holders.items())
            raise RunError(f"runs that differ in their {name} are ranked together only with --mixed: {found}")


def _common_conditions(runs: list[RunTallies]) -> dict[str, str]:
    common = {}
    for name in dict.fromkeys(name for run in runs for name in run.conditions):
        holders = {value: run.name for run in runs for value in sorted(run.conditions[name])}
        if len(holders) > 1:
            found = "; ".join(f"{run} has {value}" for value, run in holders.items())
            cure = ". Copy some with kcontract reweight --reward-version" * (name == "reward version")
            raise RunError(f"runs with different {name} cannot be ranked together: {found}{cure}")
        common[name] = next(iter(holders))
    for first, second in combinations(runs, 2):
        for task in sorted(first.versions.keys() & second.versions.keys()):
            ours, theirs = first.versions[task], second.versions[task]
            if ours - theirs and theirs - ours:
                raise RunError(
                    f"runs with different task versions cannot be ranked together: {shorten(task, 100)} is "
                    f"{min(ours - theirs)} in {first.name}, and {min(theirs - ours)} in {second.name}"
                )
    return common


def _entrants(runs: list[RunTallies]) -> list[_Entrant]:
    """One model's runs over different tasks, such as its gold run, are joined. Runs that overlap stay apart."""
    entrants: list[_Entrant] = []
    for run in runs:
        for number, (model, tallies) in enumerate(run.models.items()):
            label = model or run.name
            apart = (each for each in entrants if each.model == label and not each.tallies.keys() & tallies.keys())
            if (entrant := next(apart, None)) is None:
                entrants.append(entrant := _Entrant(label, [], {}, 0))
            entrant.runs.append(run.name)
            entrant.tallies |= tallies
            # A row too damaged to name its model is shown with the run's first.
            unclaimed = sum(count for name, count in run.without_task.items() if name not in run.models)
            entrant.without_task += run.without_task[model] + (0 if number else unclaimed)
    return entrants
