"""Watch who does the work in a call: the candidate's kernels, or a library."""

import sys
import threading
from typing import Any

import torch

from kernel_contract.runner.custom_ops import SeesInside
from kernel_contract.runner.launches import Launches
from kernel_contract.work import costs

_HEAD_START_CYCLES = 10_000_000  # About 5 ms.


class Audit(SeesInside):
    """Shows PyTorch's operators to the ledger of the call in hand, if it has one."""

    def __init__(self, launches: Launches) -> None:
        super().__init__()
        self._launches = launches

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ledger = self._launches.watching()
        return ledger.operator(func, args, kwargs) if ledger else func(*args, **kwargs)


def follow_threads(launches: Launches) -> None:
    """A dispatch mode belongs to one thread, so each new thread gets its own, for life."""

    def at_start(*event: Any) -> None:
        sys.setprofile(None)
        torch._C._push_on_torch_dispatch_stack(Audit(launches))

    threading.setprofile(at_start)


class Captured(SeesInside):
    """The operators that go into a CUDA graph, since its replays show none."""

    def __init__(self) -> None:
        super().__init__()
        self.costs: list[costs.Cost] = []

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not costs.only_looks(func) and (cost := costs.of(func, args, kwargs, result)[0]):
            self.costs.append(cost)
        return result


class DeviceShare(SeesInside):
    """The share of a call's device time that is not spent in PyTorch's ops."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @staticmethod
    def _mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def __enter__(self) -> Any:
        torch.cuda._sleep(_HEAD_START_CYCLES)  # The host queues its work meanwhile, so gaps are not counted.
        self._start = self._mark()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._end = self._mark()

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or "empty" in func.overloadpacket.__name__:
            return func(*args, **kwargs)
        start = self._mark()
        result = func(*args, **kwargs)
        self._spans.append((start, self._mark()))
        return result

    @property
    def torch_ops(self) -> int:
        return len(self._spans)

    def own_share(self) -> float:
        in_pytorch = sum(start.elapsed_time(end) for start, end in self._spans)
        return float(min(max(1 - in_pytorch / max(self._start.elapsed_time(self._end), 1e-6), 0.0), 1.0))
