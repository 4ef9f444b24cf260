"""The command that writes tasks as a prompt dataset."""

import json
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from kernel_contract.cli import options
from kernel_contract.cli.options import Device, clear_errors, fail, new_verifier
from kernel_contract.env.prompting import Prompting
from kernel_contract.runs.journal import replace_file, replacing
from kernel_contract.trainers import dataset

Trainer = StrEnum("Trainer", ["trl", "verl", "verifiers"])
_ROWS_IN_A_GROUP = 4096


def export(
    trainer: Annotated[Trainer, typer.Option(help="Whose layout to write.")],
    out: Annotated[Path, typer.Option(help="A .jsonl or .parquet file.")],
    sources: Annotated[
        list[str] | None, typer.Argument(help="Ids, files, folders or packages. The built-in suite by default.")
    ] = None,
    split: Annotated[list[str] | None, typer.Option(help="train by default, or test. May be repeated.")] = None,
    level: Annotated[list[int] | None, typer.Option(help="May be repeated.")] = None,
    family: Annotated[list[str] | None, typer.Option(help="May be repeated.")] = None,
    device: Device = "auto",
    tf32: Annotated[bool, typer.Option(help="Whether prompts allow TF32 products.")] = True,
    gates: options.Gates = None,
    extra_gate: options.ExtraGates = None,
    prompt_template: options.PromptTemplate = None,
    system_prompt: options.SystemPrompt = None,
    examples: options.Examples = None,
) -> None:
    """Write tasks as a prompt dataset for a trainer. The gold family is never exported."""
    if out.suffix not in (".jsonl", ".parquet"):
        fail(f"--out must end in .jsonl or .parquet, and is {out}")
    with clear_errors(), new_verifier(device=device, tf32=tf32, gates=gates, extra_gate=extra_gate or ()) as verifier:
        try:
            tasks = dataset.trainable(sources or None, split=split or "train", level=level, family=family)
            prompting = Prompting(prompt_template, system_prompt, examples)
            _write(out, dataset.each_row(verifier, cast(dataset.Trainer, trainer.value), tasks, prompting))
        except ValueError as error:
            fail(str(error))
    typer.echo(f"Wrote {len(tasks)} tasks to {out}")


def _write(out: Path, rows: Iterator[dict[str, Any]]) -> None:
    """A file that is there stays until the new one is whole."""
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.suffix == ".jsonl":
        return replace_file(out, (f"{json.dumps(row)}\n".encode() for row in rows))
    import pyarrow.parquet

    tables = map(pyarrow.Table.from_pylist, iter(lambda: list(islice(rows, _ROWS_IN_A_GROUP)), []))
    first = next(tables)
    with replacing(out) as file, pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
