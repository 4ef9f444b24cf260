"""Run the same code under another checkout of the project and under this one."""

import argparse
import os
from pathlib import Path


def environments(parser: argparse.ArgumentParser, other: Path) -> list[dict[str, str]]:
    """For a process that imports the other checkout, and for one that imports this."""
    if not (other / "src" / "kernel_contract").is_dir():
        parser.error(f"{other} has no src/kernel_contract")
    paths = ([str(root.resolve() / "src"), os.environ.get("PYTHONPATH")] for root in (other, Path(__file__).parents[2]))
    return [os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))} for path in paths]
