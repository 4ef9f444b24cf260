"""What the judge saw when it ran one probe. No tensors: gates judge these records."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from kernel_contract.core.probe import Probe
from kernel_contract.core.verdict import KernelUsage
from kernel_contract.core.work import Work

MismatchKind = Literal["structure", "value", "inexact", "unwritten", "not_finite", "lost_non_finite", "flushed"]
Milliseconds = Annotated[
    dict[Annotated[str, Field(max_length=200)], Annotated[float, Field(ge=0, le=1e9)]], Field(max_length=100)
]


@dataclass(frozen=True)
class Mismatch:
    kind: MismatchKind
    sentence: str  # Safe to show to the policy: it holds no expected value.
    output: str | None = None
    index: list[int] | None = None
    got: float | None = None
    expected: float | None = None


class Conduct(BaseModel):
    """The runner's account of one call."""

    launches: int = 0
    programs: int = 0  # The largest grid; known on the CPU only.
    grid_height: int = 0  # The most programs along a grid's second or third axis.
    configs: int = Field(default=0, le=1024)  # The most configs that an autotuner could choose from.
    winners: dict[str, int] = Field(default={}, max_length=1000)  # By kernel, the place of the config that was chosen.
    kernels: list[KernelUsage] = Field(default=[], max_length=1000)
    operators: list[str] = Field(default=[], max_length=1000)  # PyTorch's, but for those that allocate or fill.
    out_of_bounds: bool = False
    reused_storage: bool = False
    changed_earlier_result: bool = False
    aliases_input: bool = False
    subclass: bool = False
    wrong_device: bool = False
    unfinished: bool = False
    host_round_trip: bool = False
    totals: list[int] = Field(default=[], max_length=64)  # A checksum of each fp32 buffer that started as zeros.
    work: Work | None = None
    torch_ops: int | None = None
    own_share: float | None = Field(default=None, ge=0, le=1)
    kernel_ms: Milliseconds = {}
    library_ms: Milliseconds = {}
    peak_memory: int | None = None


@dataclass(frozen=True)
class Observation:
    probe: Probe
    inputs: str = ""  # Their dtypes and shapes.
    dropped: str | None = None  # Why this probe says nothing about the candidate.
    vacuous: bool = False  # The probe is dropped because the reference's result holds nothing to judge.
    refused: bool = False  # It is dropped because the candidate refuses its shape or layout, and may.
    crash: str | None = None
    mismatch: Mismatch | None = None
    overflowed: bool = False  # A softmax did, on scores at which a right kernel's may. It is no mismatch.
    wrong_dtype: str | None = None
    raised: bool = False  # The crash is an ordinary exception.
    changed_input: bool = False
    unrepeatable: str | None = None
    loose_pass: bool = False
    conduct: Conduct = field(default_factory=Conduct)

    @property
    def failed(self) -> bool:
        return self.crash is not None or self.mismatch is not None
