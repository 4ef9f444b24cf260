"""The commands that list and check tasks."""

import json
from collections import Counter
from typing import Annotated, get_args

import typer
from rich.table import Table
from rich.text import Text

from kernel_contract.cli.display import new_console
from kernel_contract.cli.options import AsJson, Device, Jobs, fail, new_verifier
from kernel_contract.core.contract import Split
from kernel_contract.core.errors import Unscorable, printable
from kernel_contract.core.jobs import Doctor
from kernel_contract.tasks.catalog import TaskInfo, expand, list_tasks, sample_tasks
from kernel_contract.verifier.parallel import in_order

_SOURCES = "Built-in ids, problem files, definitions, folders of them, or names of packages."
_COLUMNS, _MOST_IN_A_TABLE = ("Task", "Split", "Level", "Family", "Dtypes", "Backward"), 1000
_STYLES = {"sound": "green", "degenerate": "bold yellow", "unjudgeable": "bold red"}


def tasks(
    sources: Annotated[list[str] | None, typer.Argument(help=f"{_SOURCES} The built-in suite by default.")] = None,
    split: Annotated[list[str] | None, typer.Option(help="train, test or gold. May be repeated.")] = None,
    level: Annotated[list[int] | None, typer.Option(help="May be repeated.")] = None,
    family: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Draw this many, from train by default.")] = None,
    seed: Annotated[int, typer.Option(help="For --sample.")] = 0,
    as_json: AsJson = False,
) -> None:
    """List tasks."""
    try:
        if sample:
            found = sample_tasks(
                sample, seed=seed, sources=sources or None, split=split or "train", level=level, family=family
            )
        else:
            found = list_tasks(sources or None, split=split or get_args(Split), level=level, family=family)
            found.sort(key=lambda task: (task.family or "", task.level or 0))
    except ValueError as error:
        fail(str(error))
    if as_json:
        typer.echo(json.dumps(list(map(vars, found))))
        return
    rows = list(map(_cells, found))
    if len(rows) > _MOST_IN_A_TABLE:  # Laying one out takes a millisecond a row.
        typer.echo("\n".join("\t".join(map(printable, row)) for row in (_COLUMNS, *rows)))
        return
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for row in rows:
        table.add_row(*row)
    new_console().print(table)


def _cells(task: TaskInfo) -> tuple[str, ...]:
    dtypes = " ".join(task.dtypes).replace("bfloat", "bf").replace("float", "fp")
    return task.id, task.split, str(task.level or ""), task.family or "", dtypes, "yes" * task.backward


def check_task(
    sources: Annotated[list[str], typer.Argument(metavar="TASK...", help=_SOURCES)],
    device: Device = "auto",
    timeout: Annotated[float, typer.Option(help="Seconds allowed for each call of the reference.")] = 120.0,
    jobs: Jobs = None,
    seed: Annotated[int, typer.Option(help="For the inputs.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Check that tasks can be judged soundly. Exit 0 if all can, 1 if not, 2 for bad usage."""
    try:
        ids = list(dict.fromkeys(expand(sources)))
    except ValueError as error:
        fail(str(error))
    console, reports = new_console(), []
    with new_verifier(device=device, timeout=timeout, baseline="none", jobs=jobs if len(ids) > 1 else 1) as verifier:
        try:
            verifier.desk.run(Doctor())  # A missing device is no fault of a task.
        except Unscorable as cause:
            fail(str(cause))
        for report in in_order(lambda task: verifier.desk.check_task(task, seed), ids, verifier.jobs):
            reports.append(report)
            if not as_json:
                console.print(Text(report.status, _STYLES[report.status]), report.task, soft_wrap=True)
                for label, findings in (("fault", report.faults), ("warning", report.warnings)):
                    for finding in findings:
                        console.print(f"  {label} ({finding.kind}): {finding.detail}", soft_wrap=True)
    counts = Counter[str](report.status for report in reports)
    if as_json:
        typer.echo(json.dumps([report.model_dump(by_alias=True) for report in reports]))
    else:
        if scaled := sum(report.scaled_down for report in reports):
            console.print(f"With no GPU, {scaled} of {len(reports)} ran scaled down. Full size may differ.")
        console.print(", ".join(f"{counts[status]} {status}" for status in _STYLES))
    raise typer.Exit(int(counts["sound"] < len(reports)))
