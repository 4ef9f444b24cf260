"""The record of the candidate's kernel launches, which every backend's hooks write to."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from kernel_contract.core.verdict import KernelUsage
from kernel_contract.work.ledger import Ledger

if TYPE_CHECKING:
    from kernel_contract.runner.profiling import Profile


class CannotRun(BaseException):
    """This device cannot run the candidate. Not an Exception, so that a candidate's fallback does not hide it."""


class TooManyPrograms(BaseException):
    """The grid is too large to interpret."""


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@dataclass
class Launches:
    # Set for each call.
    disabled: bool = False
    tune: bool = False
    config: int | None = None
    reverse: bool = False
    max_programs: int | None = None
    watched: bool = False
    ledger: Ledger | None = None
    profile: "Profile | None" = None
    # Found during it.
    count: int = 0
    foreign: int = 0  # Of Triton kernels that are not its own.
    programs: int = 0
    grid_height: int = 0
    configs: int = 0
    winners: dict[str, int] = field(default_factory=dict)
    side_stream: bool = False
    out_of_bounds: bool = False
    tuning: bool = False
    kernels: dict[KernelUsage, None] = field(default_factory=dict)

    def reset(self, **settings: Any) -> None:
        vars(self).update(vars(Launches(**settings)))

    def watching(self) -> Ledger | None:
        """The ledger waits for the device, which would break the capture of a CUDA graph."""
        return None if self.ledger is None or capturing() else self.ledger

    @contextmanager
    def witnessed(self, name: str, arguments: Any = None) -> Iterator[None]:
        """Around a launch of the candidate's own kernel."""
        if ledger := self.watching():
            ledger.before_launch(arguments)
        with self.profiled(name, own=True):
            yield
        if ledger:
            ledger.after_launch()

    @contextmanager
    def profiled(self, name: str, *, own: bool) -> Iterator[None]:
        if self.profile:
            self.profile.begin()
        yield
        if self.profile:
            self.profile.end(name, own=own)


def is_own(function: Any, folder: Path, text: str) -> bool:
    """False for a Triton kernel that Inductor wrote, or that comes with an installed package."""
    path, name = Path(function.fn.__code__.co_filename), function.fn.__name__
    if not path.is_relative_to(folder / "inductor"):
        return not path.is_absolute() or path.is_relative_to(folder) or not path.exists()
    # That folder also gets what Helion makes of a function, and the kernels that a candidate hands to Inductor.
    if name.startswith("_helion_"):
        return f"def {name.removeprefix('_helion_')}(" in text
    body = ast.parse(function.src).body[0].body  # type: ignore[attr-defined]
    lines = (line.strip() for line in function.src.splitlines()[body[0].lineno - 1 :])
    joined = text.replace("\\\n", "")  # As Inductor may have stored it.
    return all(line in text or line in joined for line in lines)
