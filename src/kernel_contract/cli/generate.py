"""The command that generates tasks."""

import ast
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import typer

from kernel_contract.cli.options import Jobs, clear_errors, fail, new_verifier
from kernel_contract.cli.progress import Display
from kernel_contract.core.errors import Unscorable
from kernel_contract.generator import folder
from kernel_contract.generator.candidates import Selection
from kernel_contract.generator.families import FAMILIES
from kernel_contract.tasks.catalog import expand, read_task
from kernel_contract.tasks.structure import structure


def _check_choices(name: str, given: Iterable[object] | None, known: Collection[object]) -> None:
    if unknown := [each for each in given or () if each not in known]:
        fail(f"no task is generated with {name} {unknown[0]}; the choices are: {', '.join(map(str, known))}")


def _structures(sources: list[str]) -> set[str]:
    found, task = set(), ""
    try:
        for task in expand(sources):
            tree = ast.parse(read_task(task)[1])
            if not any(isinstance(node, ast.ClassDef) for node in tree.body):
                fail(f"--exclude: {task} is no task, since it defines no class")
            found.add(structure(tree))
    except SyntaxError as error:
        fail(f"--exclude: {task} is not Python source: {error}")
    except (Unscorable, ValueError) as error:
        fail(f"--exclude: {error}")
    return found


def generate(
    count: Annotated[int, typer.Option(min=1, help="Tasks that the folder is to hold.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder. The same options resume, or add to it.")],
    more_excluded: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same files.")] = 0,
    split: Annotated[list[str] | None, typer.Option(help="train or test. Both by default.")] = None,
    level: Annotated[list[int] | None, typer.Option(help="1 to 4. May be repeated.")] = None,
    family: Annotated[list[str] | None, typer.Option(help=f"May be repeated: {', '.join(FAMILIES)}.")] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCES...", help="Files, folders or packages of tasks that none may match."),
    ] = None,
    device: Annotated[str, typer.Option(help="Where tasks are checked. A GPU checks them at full size.")] = "cpu",
    jobs: Jobs = None,
) -> None:
    """Write new tasks, each checked to be sound. Exit 2 if the selection cannot give that many."""
    if more_excluded and not exclude:
        fail(f"unexpected argument {more_excluded[0]}")
    _check_choices("split", split, ["train", "test"])
    _check_choices("level", level, [1, 2, 3, 4])
    _check_choices("family", family, FAMILIES)
    excluded = _structures([*exclude, *(more_excluded or ())]) if exclude else set()
    typer.echo(f"Composing {count:,} tasks, to check one by one.", err=True)
    with clear_errors(), new_verifier(device=device, baseline="none", jobs=jobs) as verifier, Display(None) as display:
        tally = folder.generate(
            verifier,
            out,
            count,
            seed,
            Selection(family or (), level or (), split or (), excluded),
            on_start=lambda found: display.start(count, +Counter(sound=found)),
            on_kept=lambda: display.count("sound"),
        )
        verifier.desk.close(abort=True)  # Some judges have gone on to tasks that are not needed.
    composed = tally.kept + tally.dropped.total()
    causes = ", ".join(f"{cause} {n:,} ({n / composed:.1%})" for cause, n in tally.dropped.most_common())
    typer.echo(
        f"{out} holds {tally.kept:,} tasks, of {len(tally.structures):,} structures. Dropped: {causes or 'none'}."
    )
    if tally.kept < count:
        fail(f"this selection can give only {tally.kept:,} sound tasks, and {count:,} were asked for")
