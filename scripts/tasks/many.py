"""How long listing, sampling, exporting and `reset` take among many altered copies of generated tasks."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

from kernel_contract import KernelContractEnv, list_tasks, sample_tasks
from kernel_contract.cli.app import app
from kernel_contract.core.candidate import digest_of
from kernel_contract.generator import index


def fill(source: Path, generated: Path, imported: Path, count: int) -> None:
    heading, rows = index.read(source)
    assert heading, f"{source} is no generated folder"
    lines = [heading.model_dump_json(by_alias=True)]
    for number, row in enumerate(islice(cycle(row for row in rows if not row.faults), count)):
        text, file = f"{(source / row.file).read_text()}# Copy {number}.\n", f"{number}_{row.file}"
        (generated / file).write_text(text)
        (imported / file).write_text(text[text.index("class Model") :])
        copy = row.model_copy(update={"file": file, "digest": digest_of(text)})
        lines.append(copy.model_dump_json(exclude_defaults=True))
    (generated / index.FILE).write_text("\n".join(lines) + "\n")


def timed(what: str, work: Callable[[], object], times: int = 1) -> None:
    started = time.monotonic()
    for _ in range(times):
        work()
    print(f"| {what} | {(time.monotonic() - started) / times:.2f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="from kcontract generate")
    parser.add_argument("--count", type=int, default=100_000)
    options, envs = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as generated, tempfile.TemporaryDirectory() as imported:
        os.environ["KCONTRACT_CACHE"] = f"{generated}/.cache"
        fill(options.folder, Path(generated), Path(imported), options.count)
        timed("list_tasks", lambda: list_tasks(generated))
        timed("sample_tasks", lambda: sample_tasks(256, seed=0, sources=generated))
        timed("KernelContractEnv", lambda: envs.append(KernelContractEnv(generated, split="train")))
        envs[0].reset(seed=0)
        timed("reset, with a warm judge", envs[0].reset, 20)
        envs[0].close()
        export = ["export", generated, "--trainer", "verl", "--out", f"{generated}/rows.parquet"]
        timed("kcontract export", lambda: app(export, standalone_mode=False))
        timed("list_tasks of problems with no contract, at first", lambda: list_tasks(imported))
        timed("and again", lambda: list_tasks(imported))


if __name__ == "__main__":
    main()
