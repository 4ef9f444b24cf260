"""One GPU, shared by every judge on the machine: many may check values at once, and one may time alone."""

import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SHARES = 64


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY)  # O_CREAT is refused on another user's file in a sticky folder.
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)


class Lease:
    """A readers-writer lock on files, so that it holds across processes and ends with its holder."""

    def __init__(self, gpu_uuid: str | None, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._mode = fcntl.LOCK_UN
        # Not under TMPDIR: judges with different settings must meet at the same files.
        parts = ("queue", "lock", "door", *(f"share{n}" for n in range(_SHARES))) if gpu_uuid else ()
        files = [_open(f"/tmp/kcontract-{gpu_uuid}.{part}") for part in parts]
        self._files, self._door, self._shares = files[:2], files[2:3], files[3:]
        self.shared = False  # Whether other judges may be at work on the GPU.

    @contextmanager
    def reserve(self, fraction: float) -> Iterator[None]:
        """Wait until this fraction of the GPU's memory is promised to no other judge. 1 keeps them all out."""
        wanted, held = min(max(math.ceil(fraction * _SHARES), 1), len(self._shares)), set[int]()
        try:
            if wanted:
                with self.hold(fcntl.LOCK_UN):  # Whoever has the shares may be waiting to time.
                    self._acquire(self._door[0], fcntl.LOCK_EX)
                    self._collect(wanted, held)
                    fcntl.flock(self._door[0], fcntl.LOCK_UN)
            self.shared = wanted < len(self._shares)
            yield
        finally:
            for descriptor in (*held, *self._door):
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    def _collect(self, wanted: int, held: set[int]) -> None:
        while True:
            for share in self._shares:
                with suppress(BlockingIOError):
                    fcntl.flock(share, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    held.add(share)
                if len(held) == wanted:
                    return
            self._heartbeat()
            time.sleep(0.01)

    @contextmanager
    def hold(self, mode: int) -> Iterator[None]:
        """Hold the GPU in `mode` (LOCK_SH, LOCK_EX or LOCK_UN), then go back to the mode held before."""
        before = self._mode
        self._switch(mode)
        try:
            yield
        finally:
            self._switch(before)

    def yield_to_timers(self) -> None:
        with self.hold(fcntl.LOCK_UN):
            pass

    def _switch(self, mode: int) -> None:
        if self._files and mode != self._mode:
            queue, lock = self._files
            fcntl.flock(lock, fcntl.LOCK_UN)
            if mode != fcntl.LOCK_UN:
                # Whoever waits at the head of the queue keeps newcomers out, so a timer cannot starve.
                self._acquire(queue, fcntl.LOCK_EX)
                self._acquire(lock, mode)
                fcntl.flock(queue, fcntl.LOCK_UN)
        self._mode = mode

    def _acquire(self, descriptor: int, mode: int) -> None:
        while True:
            try:
                return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                self._heartbeat()
                time.sleep(0.002)
