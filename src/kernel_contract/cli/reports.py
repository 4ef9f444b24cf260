"""The commands that summarise and rank runs."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from kernel_contract.cli.display import new_console, show_table
from kernel_contract.cli.options import AsJson, RunFolder, clear_errors, fail
from kernel_contract.reporting import leaderboard as ranking
from kernel_contract.reporting import pages, plain, tables
from kernel_contract.reporting.audit import audit
from kernel_contract.runs.folder import Run
from kernel_contract.runs.journal import replace_file


def report(
    folder: RunFolder,
    out: Annotated[Path | None, typer.Option(help="The HTML page. DIR/report.html by default.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write one row for each sample here.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="Samples listed on the page, or 0 for all.")] = 5000,
    as_json: AsJson = False,
) -> None:
    """Audit a run, in the terminal and as one HTML page."""
    with clear_errors():
        run = Run(folder)
        page = out / "report.html" if out and out.is_dir() else out or run.path / "report.html"
        for path in filter(None, (page, csv)):
            if path.suffix in (".jsonl", ".json") and path.resolve().parent == run.path.resolve():
                fail(f"{path} would overwrite a part of the run")
        result = audit(run, sum(task.attempts for task in manifest.plan) if (manifest := run.manifest) else 0)
        if as_json:
            typer.echo(result.model_dump_json(by_alias=True))
        else:
            console = new_console()
            console.print(" ".join(tables.audit_facts(result)))
            for table in tables.audit_tables(result):
                show_table(table, console)
        listed = min(limit or result.samples, result.samples)
        page.parent.mkdir(parents=True, exist_ok=True)
        replace_file(page, map(str.encode, pages.report_page(run.name, result, islice(run, listed), listed)))
        if csv:
            with csv.open("w", encoding="utf-8-sig", newline="") as file:
                plain.write_csv(run, file)
    typer.echo(f"\nEach sample's code and counterexample: {page}", err=as_json)


def leaderboard(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders written by score or run.")],
    out: Annotated[Path, typer.Option(help="A folder for leaderboard.html, .md and .json.")],
    k: Annotated[
        list[int] | None, typer.Option("--k", min=1, help="For pass@k, beside 1. The most samples a task by default.")
    ] = None,
    p: Annotated[list[float] | None, typer.Option("--p", min=0, help="For fast_p. 1 and 2 by default.")] = None,
    mixed: Annotated[bool, typer.Option("--mixed", help="Rank runs with other gates, rewards or prompts too.")] = False,
) -> None:
    """Rank the models of these runs. Exit 2 if they cannot be compared."""
    with clear_errors():
        board = ranking.leaderboard([Run(folder) for folder in folders], k, p or (1, 2), mixed=mixed)
        out.mkdir(parents=True, exist_ok=True)
        for suffix, text in {
            "html": pages.leaderboard_page(board),
            "md": plain.leaderboard_markdown(board),
            "json": board.model_dump_json(by_alias=True, indent=2),
        }.items():
            replace_file(out / f"leaderboard.{suffix}", [text.encode()])
    console, table = new_console(), tables.board_table(board)
    console.print(tables.board_facts(board)[0])
    show_table(table.only("Rank", "Model", "Contract pass@1", "Loose pass@1", "Missing", "Unscored"), console)
    typer.echo(f"\nAll columns: {out / 'leaderboard.html'}, .md and .json")
