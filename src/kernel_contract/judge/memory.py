"""A judge's part of the GPU's memory: its cache of oracle results, and the room that a job's stages hold."""

import gc
import traceback
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Literal, TypeVar

import torch

from kernel_contract.core.errors import Crowded, TooLarge, Unscorable, about_memory, describe
from kernel_contract.judge import replays
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.reference import FP64_LIMIT
from kernel_contract.scheduler.lease import Lease
from kernel_contract.scheduler.policy import WHOLE
from kernel_contract.tasks.task import Task

Result = TypeVar("Result")
Size = Literal["none", "reduced", "full"]  # Of the calls that there must be room for.
_CPU_CACHE_BYTES = 512 << 20
_MAX_ORACLES = 64
_HOPPER_BYTES = 80 << 30
_CONTEXT_BYTES = 3 << 30  # For a judge and its runners, at rest.
_SPARE_BYTES = 1 << 30  # That the allocator may keep beyond the cache.
# Bytes for each element of a task while it is judged, with an fp64 oracle and with an fp32 one.
_FP64_COST, _FP32_COST = 48, 20
_FEW_ELEMENTS = 1 << 25  # A call on these fits in what is spare.
_MORE_OF_PARAMETERS = 4  # Copies: the judge and the runner each keep the first values beside others.
_LEAST_COPIES = 3  # Of its inputs and result: the judge's, the shared ones and the runner's.


class Room:
    """The GPU memory of one attempt at a job."""

    def __init__(self, lease: Lease, task: Task, *, light: bool, whole: bool = False) -> None:
        """`light` work seldom needs the oracle at full size. A second attempt takes the `whole` GPU."""
        elements = task.shapes.elements(()) or 0
        spare = _SPARE_BYTES + replays.ROOM_BYTES * task.problem.contract.fused
        in_fp32 = elements * _FP32_COST + _MORE_OF_PARAMETERS * task.shapes.parameter_bytes
        full = spare + (elements * _FP64_COST if elements <= FP64_LIMIT and not light else in_fp32)
        reduced = spare + _LEAST_COPIES * task.shapes.parameter_bytes
        # Whether it is worth doing with less than full size needs.
        self.scarce = task.on_gpu and not whole and full >= 2 * reduced
        full = WHOLE if whole else full
        self._bytes = {"full": full, "reduced": reduced if self.scarce else full}
        self._lease, self._held, self._needed, self._squeeze = lease, 0, 0, whole
        self._release: Callable[[], None] = lambda: None
        self._usual = max(elements, _FEW_ELEMENTS)

    def hold(self, size: Size, release: Callable[[], None] = lambda: None) -> None:
        """Wait for the room. Before any is given back, `release` frees what larger calls have left in it."""
        if size != "none":
            self._needed, self._release = self._bytes[size], release
            self.fit(0)

    def fit(self, elements: int) -> None:
        """For a call on this many. Freeing memory stalls the driver, so room is given back only once it is wanted."""
        needed = max(self._needed, _SPARE_BYTES + elements * _FP32_COST if elements > self._usual else 0)
        if needed == self._held or (needed < self._held and not self._lease.memory_wanted):
            return
        if self._held > self._bytes["reduced"]:  # Also before it queues for more.
            self._release()
            torch.cuda.empty_cache()
        self._held = needed
        self._lease.reserve(needed)
        if self._squeeze:
            self._lease.squeeze(True)

    def retry_if_crowded(self, cause: Exception) -> None:
        if self._lease.shared and about_memory(str(cause)):
            raise Crowded

    def close(self) -> None:
        if self._squeeze:
            self._lease.squeeze(False)
        self._lease.reserve(0)


class Memory:
    def __init__(self, device: torch.device, judges: int) -> None:
        self._on_gpu = device.type == "cuda"
        self.total = torch.cuda.get_device_properties(device).total_memory if self._on_gpu else _HOPPER_BYTES
        self._cache_bytes = self.total // 16 // judges if self._on_gpu else _CPU_CACHE_BYTES
        self.resting = _CONTEXT_BYTES + self._cache_bytes
        self._oracles: OrderedDict[Hashable, Oracle] = OrderedDict()

    def oracle(self, key: Hashable, make: Callable[[], Oracle]) -> Oracle:
        if key not in self._oracles:
            self._oracles[key] = make()
        self._oracles.move_to_end(key)
        return self._oracles[key]

    def trim(self, *, idle: bool) -> None:
        """Bring the cache within its bounds, oldest first. While at work, the newest oracle keeps its models."""
        excess = sum(oracle.nbytes for oracle in self._oracles.values()) - self._cache_bytes
        newest = next(reversed(self._oracles.values()), None)
        for key, oracle in list(self._oracles.items()):
            if idle or oracle is not newest:
                oracle.shortcuts.replays.clear()
            excess = oracle.shed(excess)
            if (excess > 0 or len(self._oracles) > _MAX_ORACLES) and (idle or len(self._oracles) > 1):
                excess -= oracle.nbytes
                oracle.forget_cases()  # They refer back to it, and would wait for the garbage collector.
                del self._oracles[key]
        if idle and self._on_gpu and torch.cuda.memory_allocated() > self._cache_bytes + _SPARE_BYTES:
            gc.collect()  # A task's model may refer to itself, and Python knows nothing of what it holds on the GPU.
        if idle and self._on_gpu and torch.cuda.memory_reserved() > self._cache_bytes + _SPARE_BYTES:
            torch.cuda.empty_cache()

    def give_up_cache(self) -> None:
        for oracle in self._oracles.values():
            oracle.shed(WHOLE)
        torch.cuda.empty_cache()

    def check_fits(self, task: Task) -> None:
        if (needed := _LEAST_COPIES * task.footprint) > self.total:
            where = "this GPU" if self._on_gpu else "an H100"
            raise TooLarge(f"it needs {needed / 2**30:,.0f} GB, and {where} has {self.total / 2**30:.0f}")

    def with_room(self, lease: Lease, task: Task, work: Callable[[Room], Result], *, light: bool) -> Result:
        """Do the work beside other judges. If they may have left it too little, do it again with the whole GPU."""
        room = Room(lease, task, light=light)
        try:
            return work(room)
        except (Crowded, Unscorable, torch.OutOfMemoryError, MemoryError) as cause:
            if not self._on_gpu or (isinstance(cause, Unscorable) and not about_memory(str(cause))):
                raise
        finally:
            self.trim(idle=True)
            room.close()
        self.trim(idle=True)  # The failure's traceback held tensors.
        again = Room(lease, task, light=light, whole=True)
        try:
            again.hold("full")  # From the start, so that no failure in this attempt can be put down to a neighbour.
            return work(again)
        except (Unscorable, torch.OutOfMemoryError) as cause:
            traceback.clear_frames(cause.__traceback__)
            if isinstance(cause, Unscorable):
                raise
            raise TooLarge(f"the judge lacks memory, even with the whole GPU: {describe(cause, 200)}") from None
        finally:
            self.trim(idle=True)
            again.close()
