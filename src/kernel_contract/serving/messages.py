"""The bodies of the server's own routes."""

from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from kernel_contract.core.own_gate import subset
from kernel_contract.core.verdict import Verdict
from kernel_contract.tasks.catalog import InlineTask, built_in, read_task


class TaskBody(BaseModel):
    """`task` is a built-in id. With `reference`, which is a task's source, it is only a label."""

    model_config = ConfigDict(extra="forbid")

    task: str = Field(default="", max_length=4096)
    reference: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.reference and self.task not in built_in():
            raise ValueError("give a built-in id as task, or a task's source as reference; the server reads no paths")
        return self

    def resolve(self) -> InlineTask:
        source = self.reference or read_task(built_in()[self.task])[1]
        return InlineTask(self.task, source) if self.task else InlineTask.of(source)


class SampleBody(TaskBody):
    id: str | None = Field(default=None, max_length=4096)
    completion: str


class Batch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    samples: list[SampleBody] = Field(min_length=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    gates: Annotated[tuple[str, ...], AfterValidator(subset)] | None = None


class Verdicts(BaseModel):
    verdicts: list[Verdict]
