"""What a candidate's kernels need and where its time goes, for a verdict."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from kernel_contract.core.observation import Conduct
from kernel_contract.core.verdict import KernelUsage

# Of one multiprocessor: threads, registers and bytes of shared memory. The CPU path compiles for Hopper.
_HOPPER = 2048, 65_536, 233_472
_MOST_BLOCKS, _REGISTER_STEP, _RESERVED_BYTES = 32, 256, 1024


def _limits(device: torch.device) -> tuple[int, int, int]:
    if device.type != "cuda":
        return _HOPPER
    card: Any = torch.cuda.get_device_properties(device)
    return card.max_threads_per_multi_processor, card.regs_per_multiprocessor, card.shared_memory_per_multiprocessor


def occupancy(kernel: KernelUsage, device: torch.device) -> float | None:
    """The share of a multiprocessor's warps that the kernel's blocks can fill."""
    if kernel.threads <= 0 or kernel.registers <= 0:
        return None
    threads, registers, shared = _limits(device)
    warps, each = math.ceil(kernel.threads / 32), math.ceil(32 * kernel.registers / _REGISTER_STEP) * _REGISTER_STEP
    by_shared = shared // (max(kernel.shared_bytes, 0) + _RESERVED_BYTES)
    return min(threads // 32 // warps, registers // each // warps, by_shared, _MOST_BLOCKS) * warps * 32 / threads


def kernels(calls: Iterable[Conduct], device: torch.device) -> list[KernelUsage]:
    found = dict.fromkeys(kernel for conduct in calls for kernel in conduct.kernels)
    return [kernel.model_copy(update={"occupancy": occupancy(kernel, device)}) for kernel in found]


def shared_out(profile: Conduct, milliseconds: float) -> tuple[dict[str, float], dict[str, float]]:
    """A timed call's milliseconds, by kernel and by library operator. Marks between them make a profile longer."""
    own, library = profile.kernel_ms, profile.library_ms
    scale = milliseconds / max(sum(own.values()) + sum(library.values()), milliseconds)
    return {name: scale * ms for name, ms in own.items()}, {name: scale * ms for name, ms in library.items()}
