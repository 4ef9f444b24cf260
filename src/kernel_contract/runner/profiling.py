"""Where a call's device time goes: to which of the candidate's kernels, and to which of PyTorch's operators."""

from collections import defaultdict
from typing import Any

import torch

from kernel_contract.runner.custom_ops import SeesInside
from kernel_contract.runner.launches import capturing

_HEAD_START_CYCLES = 10_000_000  # About 5 ms.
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

    def __enter__(self) -> Any:
        torch.cuda._sleep(_HEAD_START_CYCLES)  # The host queues its work meanwhile, so gaps are not counted.
        self._start = _mark()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._end = _mark()

    def begin(self) -> None:
        self._begun = None if capturing() else _mark()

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
        in_pytorch = sum(self.milliseconds(own=False).values())
        return float(min(max(1 - in_pytorch / max(self._start.elapsed_time(self._end), 1e-6), 0.0), 1.0))
