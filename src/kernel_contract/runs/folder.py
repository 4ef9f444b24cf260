"""Read a run folder. It may be read while it is written, or after a kill: a half-written last line is left out."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kernel_contract.runs.records import Entry, Manifest, RunError

VERDICTS, MANIFEST, TASKS, TRANSCRIPTS = "verdicts.jsonl", "run.json", "tasks", "transcripts.jsonl"
CHECKS = "checks.jsonl"
Stored = TypeVar("Stored", bound=BaseModel)


def parse(kind: type[Stored], text: bytes, where: str) -> Stored:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        if any(each["loc"] == ("schema",) for each in error.errors()):
            raise RunError(f"{where} has format {json.loads(text)['schema']}; upgrade kernel-contract-env") from None
        raise RunError(f"{where} is damaged: {' '.join(map(str, first['loc']))} {first['msg']}") from None


def complete_lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and text of each line."""
    with path.open("rb") as file:
        offset = 0
        for number, line in enumerate(file, 1):
            if line.strip() and (line.endswith(b"\n") or is_whole(line)):
                yield number, offset, line
            offset += len(line)


def read_records(kind: type[Stored], path: Path) -> Iterator[tuple[int, bytes, Stored]]:
    """The offset, text and content of each line."""
    for number, offset, line in complete_lines(path):
        yield offset, line, parse(kind, line, f"line {number} of {path}")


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

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def manifest(self) -> Manifest | None:
        return read_manifest(self.path)

    def located(self) -> Iterator[tuple[int, Entry]]:
        return ((offset, entry) for offset, _, entry in read_records(Entry, self.path / VERDICTS))

    def __iter__(self) -> Iterator[Entry]:
        return (entry for _, entry in self.located())

    def at(self, offset: int) -> Entry:
        return record_at(Entry, self.path / VERDICTS, offset)

    def task_file(self, digest: str) -> Path:
        return self.path / TASKS / f"{Path(digest).name}.py"


def read_run(path: str | os.PathLike[str]) -> Iterator[Entry]:
    """The verdicts of a run folder, one at a time. Each also has its sample's `model`, `turn` and `completion`."""
    return iter(Run(path))
