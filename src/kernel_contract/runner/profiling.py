"""Where a call's device time goes: to which of the candidate's kernels, and to which of PyTorch's operators."""

from collections import defaultdict
from typing import Any

import torch

from kernel_contract.runner.custom_ops import SeesInside
from kernel_contract.runner.launches import capturing

# About 0.5 ms before a span, in which the host queues its work, so that the host's time is not counted.
_LEAD_CYCLES, _MOST_LEADS = 1_000_000, 64
_MOST_NAMES = 100


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Profile(SeesInside):
    def __init__(self) -> None:
        super().__init__()
        self._spans: list[tuple[bool, str, torch.cuda.Event, torch.cuda.Event]] = []
        self._begun: torch.cuda.Event | None = None

    def begin(self) -> None:
        if capturing():
            return
        if len(self._spans) < _MOST_LEADS:
            torch.cuda._sleep(_LEAD_CYCLES)
        self._begun = _mark()

    def end(self, name: str, *, own: bool) -> None:
        if self._begun:
            self._spans.append((own, name[:200], self._begun, _mark()))
        self._begun = None

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or "empty" in func.overloadpacket.__name__:
            return func(*args, **kwargs)
        self.begin()
        result = func(*args, **kwargs)
        self.end(func.overloadpacket.__name__, own=False)
        return result

    @property
    def torch_ops(self) -> int:
        return sum(not own for own, *_ in self._spans)

    def milliseconds(self, *, own: bool) -> dict[str, float]:
        found = defaultdict[str, float](float)
        for is_own, name, start, end in self._spans:
            if is_own == own and (name in found or len(found) < _MOST_NAMES):
                found[name] += max(start.elapsed_time(end), 0.0)
        return found

    def own_share(self) -> float:
        """Of the time, that which is not spent in PyTorch's operators."""
        own, library = (sum(self.milliseconds(own=own).values()) for own in (True, False))
        return own / max(own + library, 1e-6)
