"""Watch who does the work in a call: the candidate's kernels, or a library."""

import sys
import threading
from typing import Any

import torch

from kernel_contract.runner.custom_ops import SeesInside
from kernel_contract.runner.launches import Launches
from kernel_contract.work import costs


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
