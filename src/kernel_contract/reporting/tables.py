"""Plain tables, and an audit as such, so that the terminal and HTML say the same."""

from dataclasses import dataclass

from kernel_contract.core.verdict import titled
from kernel_contract.reporting.audit import Audit, Share
from kernel_contract.reporting.intervals import Estimate

_MOST_PAIRS = 10


@dataclass(frozen=True)
class Noted:
    """For a page: text, with smaller text under it."""

    text: str
    note: str


Cell = str | int | Share | Estimate | Noted | None


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]

    def only(self, *columns: str) -> "Table":
        """Those of them that it has."""
        places = [place for place, name in enumerate(self.header) if name in columns]
        return Table(self.title, [self.header[p] for p in places], [[row[p] for p in places] for row in self.rows])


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
        (audit.damaged_lines, "Damaged lines, which are left out"),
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
