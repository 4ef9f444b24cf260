"""The record of the candidate's kernel launches, which every backend's hooks write to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kernel_contract.core.verdict import KernelUsage


class CannotRun(BaseException):
    """This device cannot run the candidate. Not an Exception, so that a candidate's fallback does not hide it."""


class TooManyPrograms(BaseException):
    """The grid is too large to interpret."""


@dataclass
class Launches:
    # Set for each call.
    disabled: bool = False
    tune: bool = False
    config: int | None = None
    reverse: bool = False
    max_programs: int | None = None
    watched: bool = False
    see_arguments: Callable[[Any], None] | None = None
    # Found during it.
    count: int = 0
    programs: int = 0
    grid_height: int = 0
    configs: int = 0
    side_stream: bool = False
    opaque: bool = False  # Some launch wrote to tensors that we were not shown.
    out_of_bounds: bool = False
    tuning: bool = False
    kernels: dict[KernelUsage, None] = field(default_factory=dict)

    def reset(self, **settings: Any) -> None:
        vars(self).update(vars(Launches(**settings)))
