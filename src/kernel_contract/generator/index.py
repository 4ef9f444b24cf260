"""`generated.jsonl`: what a folder was generated with, and then each task that was checked, in order."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from kernel_contract.core.brief import Brief
from kernel_contract.core.task_report import Finding
from kernel_contract.runs.folder import complete_lines, parse

FILE = "generated.jsonl"
OF_THE_VERIFIER = ("on_gpu", "tf32", "gates", "own_terms")  # Fields of a Brief that are no facts about the task.
_BRIEF = TypeAdapter(Brief)


class Heading(BaseModel):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    seed: int
    families: list[str]
    levels: list[int]
    splits: list[str]
    excluded: str  # A digest of the structures.


class Checked(BaseModel):
    file: str
    digest: str
    structure: str
    faults: list[Finding] = []  # With any, it was dropped.
    stated: dict[str, Any] | None = None  # What its prompt says, which takes a judge to find out.

    def brief(self, source: str) -> Brief:
        """Raises ValidationError."""
        given = {"name": self.file, "source": source, "on_gpu": False, "tf32": True}
        return _BRIEF.validate_python((self.stated or {}) | given)


def stated(brief: Brief) -> dict[str, Any]:
    return {name: value for name, value in vars(brief).items() if name not in ("name", "source", *OF_THE_VERIFIER)}


def read(folder: Path) -> tuple[Heading | None, list[Checked]]:
    """Raises RunError."""
    path, heading, rows = folder / FILE, None, []
    for number, _, line in complete_lines(path) if path.exists() else ():
        if heading:
            rows.append(parse(Checked, line, f"line {number} of {path}"))
        else:
            heading = parse(Heading, line, str(path))
    return heading, rows
