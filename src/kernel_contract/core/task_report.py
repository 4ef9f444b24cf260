"""The result of checking whether a task can be judged soundly."""

from typing import Literal

from pydantic import BaseModel, Field, computed_field

FindingKind = Literal["broken", "random", "too_large", "reference", "zeros", "constant", "identity", "unused_input"]
_UNJUDGEABLE = ("broken", "random", "too_large", "reference")


class Finding(BaseModel):
    kind: FindingKind
    detail: str


class TaskReport(BaseModel):
    """A task with `faults` is unsound. `warnings` name shortcuts that fool a weaker test, and that the gates catch."""

    schema_version: Literal[1] = Field(default=1, alias="schema")
    task: str
    faults: list[Finding] = []
    warnings: list[Finding] = []
    hardware: str | None = None
    scaled_down: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Literal["sound", "degenerate", "unjudgeable"]:
        if any(fault.kind in _UNJUDGEABLE for fault in self.faults):
            return "unjudgeable"
        return "degenerate" if self.faults else "sound"
