"""Two entrants on the tasks that both were set."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, Field

from kernel_contract.core.errors import shorten
from kernel_contract.core.verdict import GATE_TITLES, titled
from kernel_contract.reporting import metrics
from kernel_contract.reporting.attempts import Result
from kernel_contract.reporting.conditions import lesser_differences
from kernel_contract.reporting.contest import Contest
from kernel_contract.reporting.entrant import Entrant
from kernel_contract.reporting.intervals import Estimate, paired_change
from kernel_contract.runs.folder import Run
from kernel_contract.runs.records import RunError


class Side(BaseModel):
    model: str
    run: str
    turns: int | None
    checks: int | None
    samples_per_task: int
    missing: int
    unscored: int
    other_tasks: int  # That only it was set. They are left out.


class Change(BaseModel):
    a: float
    b: float
    change: Estimate


class TaskChange(BaseModel):
    task: str
    a: int  # Passes.
    b: int


class Comparison(BaseModel):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    a: Side
    b: Side
    tasks: int
    better: Literal["a", "b"] | None  # None if the interval of contract pass@1 holds 0.
    metrics: dict[str, Change]
    gained: list[TaskChange]  # B passes them at least once, and A never.
    lost: list[TaskChange]
    moved: dict[str, Change]  # Of the attempts that a gate judged, those that fail it. And outcomes before the gates.
    differences: list[str]


def entrant_in(contest: Contest, run: Run, model: str | None, flag: str) -> Entrant:
    held = [each for each in contest.entrants if each.runs[0].run.path.resolve() == run.path.resolve()]
    if len(found := [each for each in held if model in (None, each.model)]) != 1:
        models = shorten(", ".join(each.model for each in held), 500)
        cure = f"holds the models {models}; name one of them with {flag}"
        raise RunError(f"{run.path} {cure if held else 'holds no sample with a task'}")
    return found[0]


def compare(contest: Contest, a: Entrant, b: Entrant, ps: list[float]) -> Comparison:
    common = replace(contest, tasks={d: t for d, t in contest.tasks.items() if d in a.attempts and d in b.attempts})
    if not common.tasks:
        raise RunError(f"{shorten(a.label, 100)} and {shorten(b.label, 100)} have no task in common")
    tasks = common.digests(gold=(gold := common.only_gold))

    def change(test: metrics.Test) -> Change:
        return _change(*(metrics.shares(each, tasks, test, gold=gold) for each in (a, b)))

    def side(entrant: Entrant) -> Side:
        n = entrant.owes(gold=gold)
        return Side(
            model=entrant.model,
            run=entrant.runs[0].name,
            turns=entrant.budget.turns,
            checks=entrant.budget.checks,
            samples_per_task=n,
            missing=n * len(tasks) - sum(entrant.counts(tasks, lambda result: result.present)),
            unscored=sum(entrant.counts(tasks, _ends("unscored"))),
            other_tasks=len(entrant.attempts.keys() & contest.tasks.keys() - common.tasks.keys()),
        )

    tests: dict[str, metrics.Test] = {"Contract pass@1": metrics.passes, "Loose pass@1": metrics.accepted}
    tests |= {f"fast_{p:g}": metrics.faster(p) for p in ps if contest.timed}
    found = {name: change(test) for name, test in tests.items()}
    failed = sorted({gate for each in (a, b) for attempt in each.on(tasks) for gate in attempt.counted.failed})
    gates = (gate for gate in dict.fromkeys([*GATE_TITLES, *failed]) if gate in failed)
    failures = {titled(gate): each for gate in gates if (each := _of_gate(a, b, tasks, gate))}
    failures |= {outcome: change(_ends(outcome)) for outcome in ("error", "cheat", "unscored")}
    moved = {name: each for name, each in failures.items() if abs(each.change.value) > 1e-12}
    tried = [task for task in tasks if all(each.counts([task], _has_a_say)[0] for each in (a, b))]
    counts = zip(tried, a.counts(tried, metrics.passes), b.counts(tried, metrics.passes), strict=True)
    flipped = [TaskChange(task=contest.tasks[task].name, a=x, b=y) for task, x, y in counts if bool(x) != bool(y)]
    overall = found["Contract pass@1"].change
    return Comparison(
        a=side(a),
        b=side(b),
        tasks=len(tasks),
        better="b" if overall.low > 0 else "a" if overall.high < 0 else None,
        metrics=found,
        gained=[each for each in flipped if each.b],
        lost=[each for each in flipped if each.a],
        differences=lesser_differences(contest.runs),
        moved=dict(sorted(moved.items(), key=lambda item: -abs(item[1].change.value))),
    )


def _change(before: Sequence[float], after: Sequence[float]) -> Change:
    return Change(a=fmean(before), b=fmean(after), change=paired_change(before, after))


def _of_gate(a: Entrant, b: Entrant, tasks: list[str], gate: str) -> Change | None:
    """On the tasks where it judged both, or a model that stopped writing code would have mended every gate."""

    def share(entrant: Entrant, task: str) -> float | None:
        judged = [gate in each.counted.failed for each in entrant.on([task]) if gate in each.counted.judged]
        return fmean(judged) if judged else None

    pairs = [(x, y) for task in tasks if (x := share(a, task)) is not None and (y := share(b, task)) is not None]
    return _change(*zip(*pairs, strict=True)) if pairs else None


def _has_a_say(result: Result) -> bool:
    return result.present and result.outcome != "unscored"


def _ends(outcome: str) -> metrics.Test:
    return lambda result: result.outcome == outcome
