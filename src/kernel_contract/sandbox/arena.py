"""The one buffer that the judge and a runner share: device memory on a GPU, a sealed memory file on the CPU."""

import mmap
import os
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from kernel_contract.sandbox import driver, syscalls

GUARD_BYTES = 4096
GUARD_FILL = 0xFF  # NaN in every float format.
_GRANULE = 2 << 20


@dataclass(frozen=True)
class Slot:
    """A tensor's place in the arena. `start` and `nbytes` bound its storage."""

    start: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0


class Layout:
    """Hands out slots, with a guard band on both sides of each."""

    def __init__(self, start: int = 0) -> None:
        self.end = start + GUARD_BYTES

    def like(self, tensor: torch.Tensor, *, keep_strides: bool) -> Slot:
        if not keep_strides:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        offset = int(tensor.storage_offset())
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        nbytes = max(offset + span, 1) * tensor.element_size()
        slot = Slot(self.end, nbytes, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)
        self.end += -(-nbytes // 512) * 512 + GUARD_BYTES
        return slot


class Arena:
    def __init__(self, descriptor: int, size: int, device: torch.device) -> None:
        """Map an arena, and take over its descriptor."""
        self.descriptor, self.size, self.device = descriptor, size, device
        if device.type == "cuda":
            self._address = driver.map_memory(descriptor, size, device.index)
        else:
            self._mapping = mmap.mmap(descriptor, size)
        self._whole = self._as_tensor(0, size)

    @classmethod
    def create(cls, size: int, device: torch.device) -> "Arena":
        size = -(-size // _GRANULE) * _GRANULE
        if device.type == "cuda":
            descriptor = driver.create(size, device.index)
        else:
            # A runner that could shrink the file would kill the judge with SIGBUS.
            descriptor = syscalls.memory_file_of_fixed_size(size)
            os.fchmod(descriptor, 0)
        arena = cls(descriptor, size, device)
        arena.bytes(0, size).fill_(GUARD_FILL)  # Device memory may still hold the judge's expected values.
        return arena

    def bytes(self, start: int, count: int) -> torch.Tensor:
        return self._whole.narrow(0, start, count)

    def _as_tensor(self, start: int, count: int) -> torch.Tensor:
        if self.device.type == "cpu":
            return torch.frombuffer(self._mapping, dtype=torch.uint8, offset=start, count=count)
        interface = {"shape": (count,), "typestr": "|u1", "data": (self._address + start, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

    def tensor(self, slot: Slot) -> torch.Tensor:
        """A tensor with a storage of its own, so that it looks like any other."""
        storage = self._as_tensor(slot.start, slot.nbytes).untyped_storage()
        return torch.empty(0, dtype=slot.dtype, device=self.device).set_(storage, slot.offset, slot.shape, slot.stride)

    def guards(self, slot: Slot) -> list[torch.Tensor]:
        end = slot.start + slot.nbytes
        bands = ((max(slot.start - GUARD_BYTES, 0), slot.start), (end, min(end + GUARD_BYTES, self.size)))
        return [self.bytes(start, stop - start) for start, stop in bands if start < stop]

    def close(self) -> None:
        os.close(self.descriptor)
        del self._whole
        if self.device.type == "cuda":
            driver.unmap_memory(self._address, self.size)
        else:
            del self._mapping  # Unmapped when the last tensor on it goes.
