"""Read a run folder, even while it is written. A half-written last line is left out, and so is a damaged one."""

import json
import os
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kernel_contract.core.errors import first_fault
from kernel_contract.runs.records import Entry, Manifest, RunError

VERDICTS, MANIFEST, TASKS, TRANSCRIPTS = "verdicts.jsonl", "run.json", "tasks", "transcripts.jsonl"
CHECKS, DAMAGED = "checks.jsonl", "damaged.txt"
Stored = TypeVar("Stored", bound=BaseModel)


class Damaged(RunError):
    pass


def parse(kind: type[Stored], text: bytes, where: str) -> Stored:
    try:
        return kind.model_validate_json(text.removeprefix(BOM_UTF8))
    except ValidationError as error:
        for each in error.errors():
            if each["loc"] == ("schema",) and isinstance(each["input"], int) and each["input"] > 1:
                raise RunError(f"{where} has format {each['input']}; upgrade kernel-contract-env") from None
        raise Damaged(f"{where} is damaged: {first_fault(error)}") from None


def complete_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and text of each line."""
    with path.open("rb") as file:
        offset = 0
        for number, line in enumerate(file, 1):
            if line.strip() and (line.endswith(b"\n") or is_whole(line)):
                yield number, offset, line
            offset += len(line)


def record_at(kind: type[Stored], path: Path, offset: int) -> Stored:
    with path.open("rb") as file:
        file.seek(offset)
        return parse(kind, file.readline(), str(path))


def is_whole(line: bytes) -> bool:
    with suppress(ValueError):
        return isinstance(json.loads(line), dict)
    return False


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    return parse(Manifest, path.read_bytes(), str(path)) if path.exists() else None


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if self.path.name == VERDICTS:
            self.path = self.path.parent
        if not (self.path / VERDICTS).is_file():
            raise RunError(f"{path} is not a run folder: it has no {VERDICTS}")
        self.damaged: dict[str, dict[int, str]] = {}  # By file and offset, as last read: what is wrong.

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.path)

    @property
    def complaints(self) -> list[str]:
        """One for each file in which damage has been met."""
        return [
            f"{next(iter(found.values()))}. Lines of that file left out: {len(found):,}"
            for found in self.damaged.values()
            if found
        ]

    def records(self, kind: type[Stored], name: str) -> Iterator[tuple[int, Stored]]:
        """Each with its offset. A file that is absent has none."""
        path = self.path / name
        self.damaged[name] = damaged = {}
        for number, offset, line in complete_lines(path) if path.exists() else ():
            try:
                yield offset, parse(kind, line, f"line {number} of {path}")
            except Damaged as fault:
                damaged[offset] = str(fault)

    def located(self) -> Iterator[tuple[int, Entry]]:
        return self.records(Entry, VERDICTS)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for _, entry in self.located())

    def at(self, offset: int) -> Entry:
        return record_at(Entry, self.path / VERDICTS, offset)

    def task_file(self, digest: str) -> Path:
        return self.path / TASKS / f"{Path(digest).name}.py"


def read_run(path: str | os.PathLike[str]) -> Iterator[Entry]:
    """The verdicts of a run folder, one at a time. Each also has its sample's `model`, `turn` and `completion`."""
    return _with_warnings(Run(path))


def _with_warnings(run: Run) -> Iterator[Entry]:
    yield from run
    for complaint in run.complaints:
        warnings.warn(complaint, stacklevel=2)
