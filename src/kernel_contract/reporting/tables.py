"""An audit or a leaderboard as plain tables, so that the terminal, HTML and Markdown say the same."""

from dataclasses import dataclass

from kernel_contract.core.verdict import titled
from kernel_contract.reporting.audit import Audit, Share
from kernel_contract.reporting.leaderboard import Board, Standing
from kernel_contract.reporting.metrics import Estimate

Cell = str | int | Share | Estimate | None
_MOST_PAIRS = 10


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]

    def only(self, *columns: str) -> "Table":
        places = list(map(self.header.index, columns))
        return Table(self.title, list(columns), [[row[place] for place in places] for row in self.rows])


def text(cell: Cell) -> str:
    return "-" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)


def audit_facts(audit: Audit) -> list[str]:
    facts = [f"{audit.samples:,} samples: {', '.join(f'{n:,} {name}' for name, n in audit.outcomes.items() if n)}."]
    facts += [f"Profile {', '.join(audit.profiles)}, on {', '.join(audit.hardware)}."] * bool(audit.hardware)
    if audit.mean_reward is not None:
        facts.append(f"Mean reward {audit.mean_reward:.3f}.")
    if audit.mean_own_share is not None:
        facts.append(f"Mean own share of the work {audit.mean_own_share:.1%}.")
    for count, what in (
        (audit.missing, "Failed generations, counted as errors"),
        (audit.bad_rows, "Bad rows, which are unscored"),
        (audit.owed, "The run is unfinished. Attempts still owed"),
    ):
        facts += [f"{what}: {count:,}."] * bool(count)
    return facts


def audit_tables(audit: Audit) -> list[Table]:
    groups = {"That allclose accepts": audit.accepted, "All that are scored": audit.scored}
    return [
        Table(
            "Samples that break the contract",
            ["Samples", "Any violation", "Tolerance-free"],
            [[name, group.any, group.tolerance_free] for name, group in groups.items()],
        ),
        Table(
            "Loose against contract verdicts",
            ["allclose", "Contract passes", "Contract fails"],
            [[name, *row.values()] for name, row in audit.table.items() if name != "not run" or any(row.values())],
        ),
        Table(
            "Failures by gate",
            ["Gate", "Fails, of those it judged", "That allclose accepts", "Alone"],
            [[titled(name), row.failed, row.accepted, row.alone] for name, row in audit.gates.items()],
        ),
        Table(
            "Failures by operator family",
            ["Family", "Fails", "Of those allclose accepts", "Commonest gate"],
            [
                [name, row.failed, row.accepted, max(sorted(row.gates), key=row.gates.__getitem__, default=None)]
                for name, row in audit.families.items()
            ],
        ),
        Table(
            "Gates that fail together",
            ["Gates", "Samples"],
            [[f"{first} and {second}", count] for first, second, count in audit.together[:_MOST_PAIRS]],
        ),
    ]


def board_facts(board: Board) -> list[str]:
    custom = "".join(
        f" {run} has its own {', '.join(f'{name} ({value})' for name, value in found.items())}."
        for run, found in board.custom.items()
    )
    return [
        f"Tasks: {board.tasks:,}, and {board.gold_tasks} gold. Profile {board.profile}, on {board.hardware}.{custom}",
        "Brackets are 95% bootstrap intervals over tasks. A missing sample is a failure. An unscored one stays in the "
        "denominator, and is counted beside it.",
        "pass@k needs k samples a task. fast_p is the share of samples that pass with a speedup above p. The geomean "
        "is over the tasks that a model has a timed pass on, each weighing the same. Gold is contract pass@1 on the "
        "gold tasks, and their geomean.",
    ]


def _gold(standing: Standing) -> Cell:
    if not (gold := standing.gold):
        return None
    parts = [estimate.point for estimate in (gold.contract[1], gold.geomean_speedup) if estimate]
    return ", ".join(parts + [f"{gold.unscored} unscored"] * bool(gold.unscored))


def board_table(board: Board) -> Table:
    header = ["Rank", "Model", *(f"{test} pass@{k}" for k in board.ks for test in ("Contract", "Loose"))]
    mains = [standing.main for standing in board.standings if standing.main]
    eager = any(any(main.fast_over_eager.values()) and main.fast_over_eager != main.fast for main in mains)
    header += [f"fast_{p}{over}" for over in ("", *[" over eager"] * eager) for p in board.ps]
    header += ["Geomean speedup", "Gold", "Samples a task", "Missing", "Unscored"]
    rows: list[list[Cell]] = []
    for standing in board.standings:
        cells: list[Cell] = [None] * (len(header) - 2)
        if main := standing.main:
            cells = [*(test[k] for k in board.ks for test in (main.contract, main.loose)), *main.fast.values()]
            cells += main.fast_over_eager.values() if eager else ()
            cells += [main.geomean_speedup, None, main.samples_per_task, main.missing, None]
        cells[-4], cells[-1] = _gold(standing), standing.unscored
        rows.append([standing.rank, standing.model, *cells])
    return Table("Leaderboard", header, rows)
