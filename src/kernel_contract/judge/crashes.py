"""The ways in which a request to a candidate ends without its answer."""

import re
from pathlib import Path

from kernel_contract.core import solution
from kernel_contract.core.errors import shorten
from kernel_contract.core.observation import Conduct


def readable(message: str, scratch: Path) -> str:
    """A runner's, without the name of its folder."""
    return shorten(re.sub(rf"{re.escape(str(scratch))}/({solution.FOLDER}/)?", "", message), 800)


class Crash(Exception):
    """The candidate raised, died or broke a limit."""

    def __init__(self, reason: str, conduct: Conduct | None = None) -> None:
        super().__init__(reason)
        self.conduct = conduct or Conduct()


class Overdue(Crash):
    """Its kernels have had all their time on the GPU, and are still running."""


class Raised(Crash):
    """An ordinary exception, which leaves its process and the GPU in order."""


class Cheat(Exception):
    pass


class OutOfTime(Exception):
    """The candidate has used all the time that its steps have together."""


class TooLargeToInterpret(Exception):
    def __init__(self, programs: int) -> None:
        self.programs = programs
