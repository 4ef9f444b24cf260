"""The commands that summarise, rank and compare runs."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from kernel_contract.cli.display import new_console, show_table
from kernel_contract.cli.options import AsJson, RunFolder, clear_errors, fail
from kernel_contract.core.errors import printable
from kernel_contract.reporting import board_tables, comparison, pages, plain, site, tables
from kernel_contract.reporting.audit import audit
from kernel_contract.reporting.contest import Selection, read_contest
from kernel_contract.reporting.leaderboard import board_of
from kernel_contract.runs.folder import VERDICTS, Run
from kernel_contract.runs.journal import replace_file

_BRIEF = ("Rank", "Model", "Contract pass@1", "Loose pass@1", "Missing", "Unscored")
Ps = Annotated[list[float] | None, typer.Option("--p", min=0, help="For fast_p. 1 and 2 by default.")]
Mixed = Annotated[bool, typer.Option("--mixed", help="Take runs with other gates, rewards or prompts too.")]
Turns = Annotated[int | None, typer.Option(min=1, help="Count only this many turns of each episode.")]
Levels = Annotated[list[int] | None, typer.Option(help="Only these tasks. May be repeated.")]
Names = Annotated[list[str] | None, typer.Option(help="Only these tasks. May be repeated.")]


def _note(messages: Iterable[str]) -> None:
    for message in messages:
        typer.echo(f"kcontract: {printable(message)}", err=True)


def _selection(level: list[int] | None, family: list[str] | None, split: list[str] | None) -> Selection:
    return {"level": level or [], "family": family or [], "split": split or []}


def report(
    folder: RunFolder,
    out: Annotated[Path | None, typer.Option(help="The HTML page. DIR/report.html by default.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Also write one row for each sample here.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help="Samples listed on the page, or 0 for all.", show_default="5000, in 20 MB")
    ] = None,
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
        result.damaged_lines = len(run.damaged[VERDICTS])
        _note(run.complaints)
        if as_json:
            typer.echo(result.model_dump_json(by_alias=True))
        else:
            console = new_console()
            console.print(" ".join(tables.audit_facts(result)))
            for table in tables.audit_tables(result):
                show_table(table, console)
        page.parent.mkdir(parents=True, exist_ok=True)
        replace_file(page, map(str.encode, pages.report_page(run.name, result, run, limit)))
        if csv:
            with csv.open("w", encoding="utf-8-sig", newline="") as file:
                plain.write_csv(run, file)
    typer.echo(f"\nEach sample's code and counterexample: {page}", err=as_json)


def _runs_among(paths: list[Path]) -> list[Path]:
    """A pattern such as runs/* also matches logs and earlier boards. A name that matches nothing is a mistake."""
    stray = [path for path in paths if path.exists() and path.name != VERDICTS and not (path / VERDICTS).is_file()]
    if len(stray) == len(paths):
        return paths
    _note(f"{path} is left out, since it is no run folder" for path in stray)
    return [path for path in paths if path not in stray]


def leaderboard(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders written by score or run.")],
    out: Annotated[Path, typer.Option(help="A folder for leaderboard.html, .md and .json, and further pages.")],
    k: Annotated[
        list[int] | None, typer.Option("--k", min=1, help="For pass@k, beside 1. The most samples a task by default.")
    ] = None,
    p: Ps = None,
    turns: Turns = None,
    level: Levels = None,
    family: Names = None,
    split: Names = None,
    mixed: Mixed = False,
    samples: Annotated[bool, typer.Option(help="Write each sample's code, verdicts and transcript.")] = True,
) -> None:
    """Rank the models of these runs. Exit 2 if they cannot be compared."""
    folders, selection = _runs_among(folders), _selection(level, family, split)
    given: Selection = {"out": [out], "k": k or [], "p": p or [], "turns": [turns] * bool(turns), **selection}
    words = [f"--{name}={value}" for name, values in given.items() for value in values]
    words += ["--mixed"] * mixed + ["--no-samples"] * (not samples)
    paths = [f"./{path}" if str(path).startswith("-") else str(path) for path in folders]
    command = printable(shlex.join(["kcontract", "leaderboard", *paths, *words]))
    with clear_errors():
        runs = list(map(Run, folders))
        contest = read_contest(runs, mixed=mixed, turns=turns).select(selection)
        _note(complaint for run in runs for complaint in run.complaints)
        board = board_of(contest, k, p or (1, 2), command)
        site.write_site(contest, board, out, samples=samples)
    _note(["there are no plots without matplotlib; it comes with the extra named analysis"] * (not site.can_plot()))
    console = new_console()
    console.print(printable(board_tables.facts(board)))
    for table in board_tables.tables(board):
        show_table(table.only(*_BRIEF, *["Gold"] * (not board.tasks)), console)
    typer.echo(f"\nAll columns, plots and samples: {out / site.FIRST}. The table is also in .md and .json")


def compare(
    run_a: Annotated[Path, typer.Argument(help="A folder written by score or run.")],
    run_b: Annotated[Path, typer.Argument(help="Another, or the same one if it holds both models.")],
    model_a: Annotated[str | None, typer.Option(help="Needed if RUN_A holds several models.")] = None,
    model_b: Annotated[str | None, typer.Option(help="Needed if RUN_B holds several models.")] = None,
    p: Ps = None,
    turns: Turns = None,
    level: Levels = None,
    family: Names = None,
    split: Names = None,
    mixed: Mixed = False,
    as_json: AsJson = False,
) -> None:
    """Say whether B beats A on the tasks that both were set, and where. Exit 2 if they cannot be compared."""
    with clear_errors():
        runs = [Run(run_a), Run(run_b)]
        contest = read_contest(runs, mixed=mixed, turns=turns, join=False)
        _note(complaint for run in runs for complaint in run.complaints)
        a = comparison.entrant_in(contest, runs[0], model_a, "--model-a")
        b = comparison.entrant_in(contest, runs[1], model_b, "--model-b")
        contest = contest.select(_selection(level, family, split))
        result = comparison.compare(contest, a, b, p or [1, 2])
    if as_json:
        typer.echo(result.model_dump_json(by_alias=True))
        return
    console = new_console()
    console.print("\n".join(board_tables.comparison_facts(result)))
    for table in board_tables.comparison_tables(result):
        show_table(table, console)
