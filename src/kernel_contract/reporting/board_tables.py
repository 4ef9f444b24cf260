"""A leaderboard or a comparison as plain tables, so that the terminal, HTML and Markdown say the same."""

import json
from itertools import groupby

from kernel_contract.core.errors import shorten
from kernel_contract.reporting.comparison import Change, Comparison, Side, TaskChange
from kernel_contract.reporting.entrant import Budget, counted
from kernel_contract.reporting.leaderboard import Board, Standing
from kernel_contract.reporting.tables import Cell, Noted, Table

LEGEND = (
    "Brackets are 95% intervals, which cover the choice of tasks and the noise of samples. A range of ranks holds "
    "every place that paired differences in contract pass@1 cannot rule out. A missing sample is a failure. An "
    "unscored one stays in the denominator, and is counted beside it.",
    "pass@k needs k samples a task. fast_p is the share of samples that pass with a speedup above p. The geomean "
    "is over the tasks that a model has a timed pass on, each weighing the same. Gold is contract pass@1 on the "
    "gold tasks, and their geomean. Tokens are those read and written in an attempt, on average.",
)
_MOST_TASKS = 20
_UNDER_THE_MODEL = ("Turns", "Samples a task", "Sampling", "Tokens", "Reward version")


def facts(board: Board) -> str:
    told = [f"Tasks: {board.tasks:,}, and {board.gold_tasks} gold. Profile {board.profile}, on {board.hardware}."]
    told += [f"Timed against the {board.baseline} baseline." if board.baseline else "Nothing is timed."]
    told += [f"TF32 is {'allowed' if board.tf32 else 'not allowed'}."] * (board.tf32 is not None)
    told += [f"Versions: {shorten(', '.join(board.versions), 500)}."] * bool(board.versions)
    for run, found in board.custom.items():
        told.append(f"{run} has its own {', '.join(f'{name} ({value})' for name, value in found.items())}.")
    told += board.differences
    if len({standing.budget for standing in board.standings}) > 1:
        told.append("Budgets differ, so each is ranked apart; --turns cuts episodes to a common length.")
    told += [f"Damaged lines, which are left out: {board.damaged_lines:,}."] * bool(board.damaged_lines)
    return " ".join(told)


def _gold(standing: Standing) -> Cell:
    if not (gold := standing.gold):
        return None
    parts = [str(gold.contract[1]), *([gold.geomean_speedup.point] if gold.geomean_speedup else [])]
    return ", ".join(parts + [f"{gold.unscored} unscored"] * bool(gold.unscored))


def _sampling(standing: Standing) -> str:
    told = (
        ", ".join(f"{name} {x if isinstance(x, str) else json.dumps(x)}" for name, x in settings.items())
        for settings in standing.sampling
    )
    return shorten("; ".join(told), 300) or "not recorded"


def _row(board: Board, standing: Standing, *, over_eager: bool) -> dict[str, Cell]:
    main, ranks, scored = standing.main, (standing.rank, standing.worst_rank), standing.main or standing.gold
    row: dict[str, Cell] = {"Rank": "-".join(map(str, dict.fromkeys(ranks))), "Model": shorten(standing.model, 300)}
    if main:
        for k in board.ks:
            row |= {f"Contract pass@{k}": main.contract[k], f"Loose pass@{k}": main.loose[k]}
    if main and board.baseline:
        row |= {f"fast_{p}": main.fast[p] for p in board.ps}
        row |= {f"fast_{p} over eager": main.fast_over_eager[p] for p in board.ps if over_eager}
        row["Geomean speedup"] = main.geomean_speedup
    tokens = (standing.prompt_tokens, standing.completion_tokens)
    return row | {
        **({"Gold": _gold(standing)} if board.gold_tasks else {}),
        "Turns": standing.turns,
        "Samples a task": scored.samples_per_task if scored else None,
        "Missing": scored.missing if scored else None,
        "Unscored": standing.unscored,
        "Tokens": " + ".join("?" if n is None else f"{n:,.0f}" for n in tokens) if any(tokens) else None,
        "Sampling": _sampling(standing),
        "Reward version": standing.reward_version,
    }


def _folded(row: dict[str, Cell]) -> dict[str, Cell]:
    notes = [f"{name}: {cell}" for name in _UNDER_THE_MODEL if (cell := row[name])]
    kept = {name: cell for name, cell in row.items() if name not in _UNDER_THE_MODEL}
    return kept | {"Model": Noted(str(row["Model"]), ". ".join(notes))}


def tables(board: Board, *, folded: bool = False) -> list[Table]:
    """One for each budget. If `folded`, settings stand under each model's name, so that a screen holds a row."""
    mains = [standing.main for standing in board.standings if standing.main]
    over_eager = any(any(main.fast_over_eager.values()) and main.fast_over_eager != main.fast for main in mains)
    found = []
    for budget, group in groupby(board.standings, lambda standing: standing.budget):
        rows = [_row(board, standing, over_eager=over_eager) for standing in group]
        rows = list(map(_folded, rows)) if folded else rows
        found.append(Table(f"With {budget}", list(rows[0]), [list(row.values()) for row in rows]))
    return found


def _side(letter: str, side: Side) -> str:
    notes = [f"{count:,} {what}" for what, count in (("missing", side.missing), ("unscored", side.unscored)) if count]
    notes += [f"{counted(side.other_tasks, 'task')} of its own left out"] * bool(side.other_tasks)
    about = [str(Budget(side.turns, side.checks)), f"{counted(side.samples_per_task, 'sample')} a task", *notes]
    return f"{letter}: {shorten(side.model, 100)}, in {shorten(side.run, 100)}: {', '.join(about)}."


def comparison_facts(comparison: Comparison) -> list[str]:
    a, b, change = comparison.a, comparison.b, comparison.metrics["Contract pass@1"].change
    told = [_side("A", a), _side("B", b), *comparison.differences]
    if (a.turns, a.checks) != (b.turns, b.checks):
        told.append("Their budgets differ, and that is part of the difference; --turns cuts both to one length.")
    answer = f"{comparison.better.upper()} is better" if comparison.better else "The data cannot part them"
    told.append(f"{answer}: on {counted(comparison.tasks, 'task')}, B's contract pass@1 less A's is {change} points.")
    if any(side.missing or side.unscored for side in (a, b)):
        told.append("That counts missing and unscored samples as failures. Finish the runs before you rely on it.")
    return told


def comparison_tables(comparison: Comparison) -> list[Table]:
    def changes(title: str, what: str, found: dict[str, Change]) -> Table:
        rows: list[list[Cell]] = [[name, f"{c.a:.1%}", f"{c.b:.1%}", c.change] for name, c in found.items()]
        return Table(title, [what, "A", "B", "B less A, with its 95% interval"], rows)

    def flipped(verb: str, found: list[TaskChange]) -> Table:
        title = f"Tasks {verb}: {len(found):,}" + ". --json lists all" * (len(found) > _MOST_TASKS)
        return Table(title, ["Task", "A's passes", "B's passes"], [[t.task, t.a, t.b] for t in found[:_MOST_TASKS]])

    return [
        changes("Scores", "Metric", comparison.metrics),
        flipped("gained", comparison.gained),
        flipped("lost", comparison.lost),
        changes("Failures that moved", "Gate, where it judged both, or outcome", comparison.moved),
    ]
