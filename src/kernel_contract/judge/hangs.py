"""How long a call's kernels may run, and whether those that run longer hang or are merely slow."""

from collections.abc import Callable

from kernel_contract.core.probe import Probe, Shape
from kernel_contract.judge.crashes import Overdue
from kernel_contract.sandbox.protocol import BUSY_SECONDS
from kernel_contract.tasks.task import CPU_BATTERY, Task

_TINY, _LEAST = CPU_BATTERY, 1 << 10  # Elements. On these, a baseline takes microseconds.
_BRIEF_SECONDS, _FIRST_SECONDS = 0.5, 2.0
_TIMES_THE_REFERENCE = 1000


class Allowance:
    """It starts short, since no kernel can be timed beside a hang, and grows for kernels that are seen to end."""

    def __init__(self, task: Task, timeout: float) -> None:
        self._task, self._timeout = task, timeout
        self._if_tiny, self._seconds = _BRIEF_SECONDS, _FIRST_SECONDS
        self._used = 0.0
        self._at_tiny = False  # Of the latest wait.
        self.seen_slow = False  # A call has ended near its first limit. A later one would sooner or later pass it.

    @property
    def on_trial(self) -> bool:
        return self._seconds <= _FIRST_SECONDS

    @property
    def is_slow(self) -> bool:
        return self.seen_slow or not self.on_trial

    def count(self, tick: int, sharers: int, shape: Shape | None) -> None:
        """One more tick of a wait for the kernels of a call at this shape. Raises at the limit."""
        self._at_tiny = shape is not None and self._within(shape, _TINY)
        limit = self._if_tiny if self._at_tiny else self._seconds
        self._used = self._used * (tick > 1) + BUSY_SECONDS / sharers
        if self._used >= limit:
            self._used = 0.0
            raise Overdue(f"its kernels timed out after {limit:.3g} s on the GPU")

    def note_result(self) -> None:
        """A later hang may depend on the calls before it, and would not show again in a new runner."""
        self._if_tiny = max(self._if_tiny, _FIRST_SECONDS)
        self.seen_slow |= not self._at_tiny and self._used >= _FIRST_SECONDS / 2

    def hangs(self, probe: Probe, is_overdue: Callable[[Probe], bool], reference_seconds: Callable[[], float]) -> bool:
        """About a probe that was overdue. If it does not hang, the allowance has grown for another try."""
        if self._if_tiny < _FIRST_SECONDS:
            least = self._shrunk(probe, _LEAST)
            if least and is_overdue(least):
                return True
            self._if_tiny = _FIRST_SECONDS
            if self._within(probe.shape, _TINY):
                return False
        if (tiny := self._shrunk(probe, _TINY)) and (tiny == probe or is_overdue(tiny)):
            return True
        self.be_patient(reference_seconds())
        return False

    def be_patient(self, reference_seconds: float) -> None:
        """With kernels that are slow, and are not known to hang."""
        patient = max(self._timeout / 4, _TIMES_THE_REFERENCE * reference_seconds, 2 * _FIRST_SECONDS)
        self._if_tiny = self._seconds = patient

    def _within(self, shape: Shape, elements: int) -> bool:
        return 0 < (self._task.shapes.elements(shape) or 0) <= elements

    def _shrunk(self, probe: Probe, elements: int) -> Probe | None:
        shape = probe.shape if self._within(probe.shape, elements) else self._task.reduced(elements)
        return probe.but(shape=shape) if self._within(shape, elements) else None
