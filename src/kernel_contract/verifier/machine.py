"""What this machine has for judges, found without loading PyTorch or CUDA into the caller."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from kernel_contract.core.cards import cards

# A judge and its runners hold about 2 GB of a GPU in CUDA contexts alone, and as much on the host.
_MOST_ON_A_GPU = 8
_HOST_BYTES = 2 << 30
_CARD_BYTES = 8 << 30  # For each judge, so that most of a small card is left for tensors.
_CGROUP, _GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_COUNT_GPUS = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def gpus(device: str) -> list[int]:
    """The indices that `device` stands for."""
    kind, _, named = device.partition(":")
    if named or kind == "cpu":
        return list(dict.fromkeys(int(index) for index in named.split(",") if index))
    counted = subprocess.run([sys.executable, "-IS", "-c", _COUNT_GPUS], capture_output=True, check=False)
    return list(range(int(counted.stdout or 0)))


def _limits(v2: str, *v1: str) -> list[list[int]]:
    """What this process's control group and those above it allow. A container may see far more than it may use."""
    groups = _GROUPS.read_text().splitlines() if _GROUPS.exists() else []
    own = Path(next((line[4:] for line in groups if line.startswith("0::/")), ""))
    found = []
    for names in (*([str(folder / v2)] for folder in (own, *own.parents)), v1):
        with suppress(OSError, ValueError):  # No limit is "max" in version 2, and -1 in version 1.
            found.append([int(word) for name in names for word in (_CGROUP / name).read_text().split()])
    return [numbers for numbers in found if numbers[0] > 0]


def room_for_judges(gpu_count: int, share: float = 1.0) -> int:
    """On this many GPUs, with this share of the cores and the host's memory."""
    quotas = _limits("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    cores = min([len(os.sched_getaffinity(0)), *(math.ceil(quota / period) for quota, period in quotas)])
    allowed = [nbytes for (nbytes,) in _limits("memory.max", "memory/memory.limit_in_bytes")]
    fit = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *allowed]) // _HOST_BYTES
    on_a_gpu = min([_MOST_ON_A_GPU, *(max(card.nbytes // _CARD_BYTES, 1) for card in (cards() if gpu_count else ()))])
    return max(min(int(share * min(cores, fit)), on_a_gpu * gpu_count or fit), 1)
