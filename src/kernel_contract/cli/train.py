"""The command that trains a model with TRL."""

from importlib.util import find_spec

import typer

from kernel_contract.cli.options import clear_errors, fail
from kernel_contract.trainers import grpo

# Its options take several values each, which argparse reads.
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def train(context: typer.Context) -> None:
    """Train a model against the contract with TRL's GRPO, in one turn or many."""
    options = grpo.parse(context.args)
    if missing := [name for name in ("trl", "peft") if not find_spec(name)]:
        fail(f"{missing[0]} is not installed; it comes with the extra named trl")
    with clear_errors():
        grpo.train(options)
