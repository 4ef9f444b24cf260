"""Rank the models of several runs, all over the same tasks. Each is ranked among those with its budget."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, Field

from kernel_contract.reporting.conditions import lesser_differences
from kernel_contract.reporting.contest import Contest, read_contest
from kernel_contract.reporting.entrant import Budget, Entrant
from kernel_contract.reporting.intervals import paired_change
from kernel_contract.reporting.metrics import Scores, passes, scores, shares
from kernel_contract.runs.folder import Run


class Standing(BaseModel):
    rank: int = 0  # One more than the models that are clearly better.
    worst_rank: int = 0  # Behind all but those that are clearly worse.
    model: str
    runs: list[str]
    main: Scores | None  # Over every task but the gold ones.
    gold: Scores | None  # None if the model has not tried them.
    unscored: int  # Including rows that name no task.
    turns: int | None = None
    checks: int | None = None
    sampling: list[dict[str, Any]] = []
    prompt_tokens: float | None = None  # Of an attempt, on average.
    completion_tokens: float | None = None
    reward_version: int | None = None

    @property
    def budget(self) -> Budget:
        return Budget(self.turns, self.checks)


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
    baseline: str | None = None  # None if nothing is timed.
    tf32: bool | None = None
    versions: list[str] = []
    differences: list[str] = []
    damaged_lines: int = 0
    command: str = ""


def leaderboard(
    runs: Sequence[Run], ks: Sequence[int] | None = None, ps: Sequence[float] = (1, 2), *, mixed: bool = False
) -> Board:
    return board_of(read_contest(runs, mixed=mixed), ks, ps)


def board_of(contest: Contest, ks: Sequence[int] | None, ps: Sequence[float], command: str = "") -> Board:
    """By default k is 1, and the most samples that any model has for a task."""
    ks = sorted({1, *(ks or [max(entrant.owes(gold=False) for entrant in contest.entrants)])})
    standings = {entrant: _standing(contest, entrant, ks, ps) for entrant in contest.entrants}
    _rank(contest, standings)
    conditions = contest.conditions
    return Board(
        hardware=conditions.get("hardware", "unknown hardware"),
        profile=conditions.get("profile", "unknown"),
        tasks=len(contest.digests(gold=False)),
        gold_tasks=len(contest.digests(gold=True)),
        ks=ks,
        ps=list(dict.fromkeys(f"{p:g}" for p in ps)),
        standings=sorted(standings.values(), key=_order),
        custom={run.name: run.custom for run in contest.runs if run.custom},
        baseline=conditions.get("baseline", "unknown") if contest.timed else None,
        tf32={"True": True, "False": False}.get(conditions.get("tf32", "")),
        versions=sorted(set().union(*(run.libraries for run in contest.runs))),
        differences=lesser_differences(contest.runs),
        damaged_lines=sum(len(lines) for run in contest.runs for lines in run.run.damaged.values()),
        command=command,
    )


def _standing(contest: Contest, entrant: Entrant, ks: Sequence[int], ps: Sequence[float]) -> Standing:
    main, gold, attempts = contest.digests(gold=False), contest.digests(gold=True), list(entrant.on(contest.tasks))
    tried = entrant.attempts.keys() & gold

    def tokens(kind: str) -> float | None:
        counts = ([getattr(exchange, kind) for exchange in each.exchanges] for each in entrant.on(main or gold))
        known = [sum(filter(None, each)) for each in counts if any(count is not None for count in each)]
        return fmean(known) if known else None

    return Standing(
        model=entrant.label,
        runs=[run.name for run in entrant.runs],
        main=scores(entrant, main, ks, ps, gold=False, timed=contest.timed) if main else None,
        gold=scores(entrant, gold, ks, ps, gold=True, timed=contest.timed) if tried else None,
        unscored=entrant.without_task + sum(attempt.counted.outcome == "unscored" for attempt in attempts),
        turns=entrant.budget.turns,
        checks=entrant.budget.checks,
        sampling=entrant.sampling,
        prompt_tokens=tokens("read"),
        completion_tokens=tokens("written"),
        reward_version=int(version) if (version := contest.conditions.get("reward version")) else None,
    )


def _rank(contest: Contest, standings: dict[Entrant, Standing]) -> None:
    """Two models are parted only if their paired difference in contract pass@1 is."""
    tasks = contest.digests(gold=(gold := contest.only_gold))
    for budget in {entrant.budget for entrant in standings}:
        group = [(s, shares(e, tasks, passes, gold=gold)) for e, s in standings.items() if e.budget == budget]
        for standing, _ in group:
            standing.rank, standing.worst_rank = 1, len(group)
        for (first, ours), (second, theirs) in combinations(group, 2):
            change = paired_change(ours, theirs)
            if change.low > 0 or change.high < 0:
                better, worse = (second, first) if change.low > 0 else (first, second)
                better.worst_rank -= 1
                worse.rank += 1


def _order(standing: Standing) -> tuple[Any, ...]:
    """By budget, then by contract pass@1 and fast_p."""
    scored = standing.main or standing.gold
    estimates = (scored.contract[1], *scored.fast.values()) if scored else ()
    merit = [-round(estimate.value, 12) for estimate in estimates if estimate] or [1]
    return standing.checks or 0, standing.turns or math.inf, merit, standing.model
