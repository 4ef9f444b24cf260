"""Requests, which the judge pickles, and replies, which are JSON because the runner is not trusted."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field

from kernel_contract.core.calls import Script
from kernel_contract.core.driver import Binary
from kernel_contract.core.held import Part
from kernel_contract.core.observation import Conduct
from kernel_contract.core.probe import Backward, Layouts
from kernel_contract.sandbox.arena import Slot

Text = Annotated[str, Field(max_length=4000)]
Need = Literal["none", "shared", "alone"]  # Of the GPU.
BUSY_SECONDS = 0.25


@dataclass(frozen=True)
class Start:
    comparison: Binary | None  # The kernel that compares stretches of memory. Without one, it runs on the CPU.
    takes_turns: bool  # Within Build and Call, it says when its need of the GPU changes.


@dataclass(frozen=True)
class WarmUp:
    """Run a first kernel, and load what is named among `matmul` and `convolution`."""

    libraries: frozenset[str]


@dataclass(frozen=True)
class SelfTest:
    """Check the repaired interpreter."""


@dataclass(frozen=True)
class Attach:
    """Map the arena whose descriptor comes with this request. Size 0 only lets go of the last one."""

    size: int


@dataclass(frozen=True)
class Load:
    source: str
    entry: str
    compile_cache: str | None = None  # For trusted code: where torch.compile and Triton keep their work.
    gated: bool = False  # A candidate, and no baseline.
    files: tuple[tuple[str, bytes], ...] = ()
    text: str = ""  # All that its author wrote, if that is not `source`.


@dataclass(frozen=True)
class Build:
    model: int
    arguments: tuple[Any, Any]  # Positional and keyword.
    seed: int
    dtype: torch.dtype | None
    training: bool
    compile: bool = False
    entry: str | None = None  # Another class than the one that was loaded.
    list_tensors: bool = False
    state: tuple[str, ...] = ()  # The tensors that a call updates. They are put back before the next.
    # Only construct it, on the host. Or take the one that such a request has left.
    ahead: Literal["construct", "take"] | None = None


@dataclass(frozen=True)
class Assign:
    """Undo the last such request, and then overwrite tensors that a model holds."""

    model: int
    values: list[tuple[Part, Slot]]
    state: tuple[str, ...] = ()  # As for a Build.


@dataclass(frozen=True)
class Call:
    model: int
    inputs: list[Any]  # Slots stand for tensors.
    outputs: list[Slot]
    cotangents: list[Slot | None] = field(default_factory=list)  # Gradients of the outputs, for a backward pass.
    script: Script = field(default_factory=Script)
    shared: tuple[int, ...] = ()  # The outputs that need not be new tensors.
    keep_inputs: bool = False  # The next call gets the very same tensor objects.
    config: int | None = None  # Every autotuner takes this one of its configs.
    mode: Literal["plain", "repeat", "audit", "profile", "disable_zero", "disable_poison"] = "plain"
    free: tuple[str, ...] = ()  # For an audit: what may be left to a library.
    tf32: bool = True
    default_flags: bool = False  # No TF32 in matrix products, as in KernelBench.
    repeatable: bool = False  # Keep cuDNN to algorithms that repeat bit for bit.
    tune: bool = False
    max_programs: int | None = None
    release: bool = False  # Give cached device memory back afterwards.


@dataclass(frozen=True)
class Time:
    model: int
    calls: list[tuple[list[Any], list[Slot | None], list[Slot]]]  # Inputs, cotangents and outputs.
    tf32: bool
    rewind: bool = False  # Put the state back before each call, which the judge's clock would otherwise charge for.
    takes_turns: bool = False  # It only warms up, so it says when it compiles.


@dataclass(frozen=True)
class Release:
    """Give cached device memory back."""


@dataclass(frozen=True)
class Reclaim:
    """Take again what was last given back, so that no timed call waits for the driver."""


@dataclass(frozen=True)
class Rehearsal:
    """The form of a call that is yet to come."""

    inputs: list[Any]  # Meta tensors stand for tensors.
    arguments: tuple[Any, Any]
    dtype: torch.dtype | None
    training: bool
    layouts: Layouts
    backward: Backward | None
    config: int | None


@dataclass(frozen=True)
class Precompile:
    """In place of a Start: compile for a candidate, reply once, and end."""

    entry: str
    rehearsals: list[Rehearsal]
    winners: dict[str, int]
    capability: int
    processes: int
    shared_limit: int | None  # In bytes, if there is a card.
    load: Load | None = None  # Unless it is in this folder already.
    first_limit: float | None = None  # Seconds on a core, for each kernel of the first rehearsal.


Request = Start | Precompile | WarmUp | SelfTest | Attach | Load | Build | Assign | Call | Time | Release | Reclaim


class Held(BaseModel):
    """A tensor that a model holds."""

    name: Text
    shape: list[Annotated[int, Field(ge=0)]] = Field(max_length=64)
    digest: int
    is_parameter: bool = False


class Returned(BaseModel):
    dtype: str = Field(pattern=r"^\w{1,30}$")
    shape: list[int] = Field(max_length=64)


class Failure(BaseModel):
    kind: Literal[
        "exception",
        "compile_error",
        "slow_compile",
        "illegal_access",
        "unsupported",
        "too_many_programs",
        "out_of_memory",
    ]
    message: Text
    fatal: bool = False  # The CUDA context is lost.
    of_the_system: bool = False  # A file, a program or a package failed it, so the machine may be at fault.
    amount: int = 0  # Programs, or bytes needed.


class Reply(BaseModel):
    needs: Need | None = None  # If set, the request is not over: the runner waits for an empty message, and goes on.
    busy: int = 0  # With `needs`: for how many times BUSY_SECONDS it has been waiting for its kernels.
    failure: Failure | None = None
    tampered: Text | None = None
    confinement: list[Text] = []
    held: list[Held] = []
    outline: list[Text] = []
    returned: list[Returned] = []
    conduct: Conduct = Conduct()
    seconds: list[Annotated[float, Field(ge=0, allow_inf_nan=False)]] = []
    floor_seconds: float = 0.0
    # Per timed call and output, the order in which its dimensions lie in memory.
    orders: list[list[list[int]]] = []
