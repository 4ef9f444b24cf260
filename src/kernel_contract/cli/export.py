"""The command that writes tasks as a prompt dataset."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast

import typer

from kernel_contract.cli import options
from kernel_contract.cli.options import Device, clear_errors, fail, new_verifier
from kernel_contract.env.prompting import Prompting
from kernel_contract.runs.journal import replace_file
from kernel_contract.trainers import dataset

Trainer = StrEnum("Trainer", ["trl", "verl", "verifiers"])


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
            layout = cast(dataset.Trainer, trainer.value)
            rows = dataset.training_rows(
                verifier,
                layout,
                sources or None,
                split=split or "train",
                level=level,
                family=family,
                prompting=Prompting(prompt_template, system_prompt, examples),
            )
        except ValueError as error:
            fail(str(error))
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.suffix == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
        else:
            replace_file(out, (f"{json.dumps(row)}\n".encode() for row in rows))
    typer.echo(f"Wrote {len(rows)} tasks to {out}")
