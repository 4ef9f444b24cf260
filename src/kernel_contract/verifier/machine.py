"""What this machine has for judges, found without loading PyTorch or CUDA into the caller."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# A judge and its runners hold about 2 GB of a GPU in CUDA contexts alone, and as much on the host.
_MOST_ON_A_GPU = 8
_HOST_BYTES = 2 << 30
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


def _cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # A container may see every core and be allowed a few.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def room_for_judges(gpu_count: int, share: float = 1.0) -> int:
    """On this many GPUs, with this share of the cores and the host's memory."""
    fit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _HOST_BYTES
    return max(min(int(share * min(_cores(), fit)), _MOST_ON_A_GPU * gpu_count or fit), 1)
