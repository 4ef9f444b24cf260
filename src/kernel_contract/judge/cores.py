"""Keep some cores free for timing. A runner that shares its core with a compiler queues its kernels late."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ONE_IN, _AT_MOST_ONE_IN = 8, 4


def _confine(pid: int, cores: list[int]) -> None:
    """Each of its threads, since a backward is queued by one of autograd's."""
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                os.sched_setaffinity(int(thread.name), cores)


class Cores:
    """Every judge on a machine sets aside the same ones, and each GPU times on one of those."""

    def __init__(self, gpu: int, gpus: int = 1) -> None:
        """`gpu` is a place among all the machine's `gpus`, and not among those that this process sees."""
        cores = sorted(os.sched_getaffinity(0))
        border = len(cores) - max(len(cores) // _ONE_IN, min(gpus, len(cores) // _AT_MOST_ONE_IN) * (gpus > 1))
        self._working, aside = cores[:border], cores[border:][::-1]
        self._quiet = aside[gpu : gpu + 1] or self._working

    def keep_to_work(self, pid: int) -> None:
        """Its later children inherit this."""
        with suppress(OSError):
            os.sched_setaffinity(pid, self._working)

    @contextmanager
    def timing(self, *pids: int) -> Iterator[None]:
        """Cores differ by more than the noise of a short kernel, so all of these take turns on one."""
        core = secrets.choice(self._quiet)
        for pid in pids:
            _confine(pid, [core])
        try:
            yield
        finally:
            for pid in pids:
                _confine(pid, self._working)
