"""A verdict as text for a person. Text from a candidate is never read as markup."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernel_contract.core.verdict import Verdict, titled

_STYLES = {"pass": "green", "fail": "bold red"}


def show(verdict: Verdict, console: Console) -> None:
    if any(gate.status != "not_run" for gate in verdict.gates.values()):
        table = Table("Gate", "Status", "Reason", box=None, pad_edge=False)
        table.columns[0].no_wrap = True
        for name, gate in verdict.gates.items():
            status = Text(gate.status, _STYLES.get(gate.status, "dim"))
            table.add_row(Text(titled(name)), status, Text(gate.reason))
        console.print(table)
    for name, gate in verdict.failures.items():
        if (example := gate.counterexample) and example.index is not None:
            where = f"{example.output} at {example.index} is {example.got}, and should be {example.expected}"
            console.print(f"Counterexample for {name}: on {example.inputs}, {where}")
    if verdict.library_ops:
        console.print(f"Left to a library: {', '.join(verdict.library_ops)}")
    for note in verdict.notes:
        console.print(f"Note: {note}", style="dim")
    facts = {
        "reward": "none" if verdict.reward is None else f"{verdict.reward:.3f}",
        "allclose": {True: "accepts", False: "rejects", None: None}[verdict.loose_pass],
        "own share": verdict.own_share is not None and f"{verdict.own_share:.0%}",
        "speedup": verdict.timing and f"{verdict.timing.speedup:.2f}x over {verdict.timing.baseline}",
        "speed of light": verdict.speed_of_light and f"{verdict.speed_of_light:.0%}",
        "SOL score": verdict.workloads and f"{verdict.sol_score:.3f} over {len(verdict.workloads)} workloads",
        "on": verdict.hardware,
        "size": "scaled down" if verdict.scaled_down else None,
    }
    console.print(
        Text(verdict.outcome, "bold green" if verdict.outcome == "pass" else "bold red"),
        f"({', '.join(f'{name} {value}' for name, value in facts.items() if value)})",
        verdict.reason,
    )
