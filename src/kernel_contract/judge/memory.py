"""A judge's part of the GPU's memory: its cache of oracle results, and its turn among other judges."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import TypeVar

import torch

from kernel_contract.core.errors import Crowded, Delayed, TooLarge, Unscorable
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.reference import FP64_LIMIT
from kernel_contract.sandbox.lease import Lease
from kernel_contract.tasks.task import Task

Result = TypeVar("Result")
_CPU_CACHE_BYTES = 512 << 20
_MAX_ORACLES = 64
_HOPPER_BYTES = 80 << 30
_CONTEXT_BYTES = 3 << 30  # For a judge and its runners, at rest.
_SPARE_BYTES = 1 << 30  # That the allocator may keep beyond the cache.
# Bytes for each element of a task while it is judged, with an fp64 oracle and with an fp32 one.
_FP64_COST, _FP32_COST = 48, 20
_MOST_AT_FIRST = 0.9  # The rest is for judges that have lent their share.
_LEAST_COPIES = 3  # Of its inputs and result: the judge's, the shared ones and the runner's.


class Memory:
    def __init__(self, device: torch.device, lease: Lease, judges: int) -> None:
        self._on_gpu, self._lease = device.type == "cuda", lease
        self._total = torch.cuda.get_device_properties(device).total_memory if self._on_gpu else _HOPPER_BYTES
        self._cache_bytes = self._total // 16 // judges if self._on_gpu else _CPU_CACHE_BYTES
        self._room = max(self._total - judges * (_CONTEXT_BYTES + self._cache_bytes), self._total // 8)
        self._share = 0.0  # Of the work in hand, or 0 if it must lend nothing.
        self._oracles: OrderedDict[Hashable, Oracle] = OrderedDict()

    def oracle(self, key: Hashable, make: Callable[[], Oracle]) -> Oracle:
        if key not in self._oracles:
            self._oracles[key] = make()
        self._oracles.move_to_end(key)
        return self._oracles[key]

    def trim(self, *, idle: bool) -> None:
        """Bring the cache within its bounds, oldest first. While at work, the newest oracle keeps its models."""
        excess = sum(oracle.nbytes for oracle in self._oracles.values()) - self._cache_bytes
        for key, oracle in list(self._oracles.items()):
            excess = oracle.shed(excess)
            if (excess > 0 or len(self._oracles) > _MAX_ORACLES) and (idle or len(self._oracles) > 1):
                excess -= oracle.nbytes
                oracle.forget_cases()  # They refer back to it, and would wait for the garbage collector.
                del self._oracles[key]
        if idle and self._on_gpu and torch.cuda.memory_reserved() > self._cache_bytes + _SPARE_BYTES:
            torch.cuda.empty_cache()

    def check_fits(self, task: Task) -> None:
        if (needed := _LEAST_COPIES * task.footprint) > self._total:
            where = "this GPU" if self._on_gpu else "an H100"
            raise TooLarge(f"it needs {needed / 2**30:,.0f} GB, and {where} has {self._total / 2**30:.0f}")

    def with_room(self, task: Task, work: Callable[[], Result], *, light: bool) -> Result:
        """Do the work once other judges leave room for it. If that fails, do it again with the GPU to ourselves.

        `light` work seldom needs the oracle at full size.
        """
        elements = task.shapes.elements(()) or 0
        share = (
            _SPARE_BYTES + elements * (_FP64_COST if elements <= FP64_LIMIT and not light else _FP32_COST)
        ) / self._room
        squeeze = False
        if self._on_gpu:
            try:
                return self._reserved(min(share, _MOST_AT_FIRST), work)
            except (Crowded, Unscorable, torch.OutOfMemoryError, MemoryError) as cause:
                squeeze = not isinstance(cause, Delayed)
            self.trim(idle=True)
        return self._reserved(1, work, squeeze=squeeze)

    def _reserved(self, share: float, work: Callable[[], Result], *, squeeze: bool = False) -> Result:
        self._share = share if share < 1 else 0
        with self._lease.reserve(share), self._lease.squeeze() if squeeze else nullcontext():
            try:
                return work()
            finally:
                self.trim(idle=True)

    def lend(self, task: Task, release: Callable[[], None]) -> Callable[[], None]:
        """Give back all but what reduced sizes need, once `release` has freed it. Returns the way to get it again."""
        kept = (_SPARE_BYTES + _LEAST_COPIES * task.shapes.parameter_bytes) / self._room
        if self._share < 2 * kept:
            return lambda: None
        release()
        torch.cuda.empty_cache()
        self._lease.shrink(kept)
        return lambda: self._lease.grow(self._share)
