"""One GPU, shared by every judge on the machine: many may check values at once, and one may time alone."""

import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from kernel_contract.core.clock import clock

_SHARES = 64
_SECONDS_TO_MAKE_WAY = 1.5


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY)  # O_CREAT is refused on another user's file in a sticky folder.
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)


def _taken(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


class Lease:
    """A readers-writer lock on files, so that it holds across processes and ends with its holder."""

    def __init__(self, gpu_uuid: str | None, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._mode = fcntl.LOCK_UN
        # Not under TMPDIR: judges with different settings must meet at the same files.
        parts = (
            ("queue", "lock", "door", "large", "squeeze", *(f"share{n}" for n in range(_SHARES))) if gpu_uuid else ()
        )
        files = [_open(f"/tmp/kcontract-{gpu_uuid}.{part}") for part in parts]
        self._files, self._doors, self._squeeze, self._shares = files[:2], files[2:4], files[4:5], files[5:]
        self.shared = False  # Whether other judges may be at work on the GPU.
        self._held, self._company = set[int](), False

    @contextmanager
    def reserve(self, fraction: float) -> Iterator[None]:
        """Wait until this fraction of the GPU's memory is promised to no other judge. 1 keeps them all out."""
        try:
            self._company = False
            self.grow(fraction)
            self.shared = len(self._held) < len(self._shares)
            yield
        finally:
            self._keep(0)

    @contextmanager
    def squeeze(self) -> Iterator[None]:
        """With every share in hand, ask the other judges for the memory that they hold at rest."""
        try:
            for descriptor in self._squeeze:
                self._acquire(descriptor, fcntl.LOCK_EX)
                time.sleep(_SECONDS_TO_MAKE_WAY)
            yield
        finally:
            for descriptor in self._squeeze:
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    def squeezed(self) -> bool:
        return len(self._held) < len(self._shares) and any(map(_taken, self._squeeze))

    def grow(self, fraction: float) -> None:
        """Queue for a new share with nothing in hand, so that no two judges wait for each other."""
        self._keep(0)
        if wanted := self._count(fraction):
            door, large = self._doors
            # Whoever has the shares may be waiting to time.
            with self.hold(fcntl.LOCK_UN), clock("waiting for memory"):
                if 2 * wanted > _SHARES:  # Two such never fit together, so the second need not block the door.
                    self._acquire(large, fcntl.LOCK_EX)
                self._acquire(door, fcntl.LOCK_EX)
                self._collect(wanted)
                fcntl.flock(door, fcntl.LOCK_UN)
        self.had_company()

    def shrink(self, fraction: float) -> None:
        self._keep(self._count(fraction))
        self.shared = True

    def _count(self, fraction: float) -> int:
        return min(max(math.ceil(fraction * _SHARES), 1), len(self._shares))

    def _keep(self, count: int) -> None:
        while len(self._held) > count:
            fcntl.flock(self._held.pop(), fcntl.LOCK_UN)
        for door in self._doors if 2 * count <= _SHARES else ():
            fcntl.flock(door, fcntl.LOCK_UN)

    def had_company(self) -> bool:
        """Whether another judge was at work when this reservation began, or at any call of this method since."""
        self._company = self._company or any(_taken(share) for share in self._shares if share not in self._held)
        return self._company

    def _collect(self, wanted: int) -> None:
        while True:
            for share in self._shares:
                with suppress(BlockingIOError):
                    fcntl.flock(share, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._held.add(share)
                if len(self._held) == wanted:
                    return
            self._heartbeat()
            time.sleep(0.01)

    @contextmanager
    def hold(self, mode: int) -> Iterator[None]:
        """Hold the GPU in `mode` (LOCK_SH, LOCK_EX or LOCK_UN), then go back to the mode held before."""
        before = self._mode
        self.switch(mode)
        try:
            yield
        finally:
            self.switch(before)

    @property
    def alone(self) -> bool:
        return self._mode == fcntl.LOCK_EX

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Go back to the present mode afterwards, whatever it is switched to meanwhile."""
        with self.hold(self._mode):
            yield

    def yield_to_timers(self) -> None:
        with self.hold(fcntl.LOCK_UN):
            pass

    def switch(self, mode: int) -> None:
        if self._files and mode != self._mode:
            queue, lock = self._files
            fcntl.flock(lock, fcntl.LOCK_UN)
            if mode != fcntl.LOCK_UN:
                # Whoever waits at the head of the queue keeps newcomers out, so a timer cannot starve.
                with clock("waiting for the GPU"):
                    self._acquire(queue, fcntl.LOCK_EX)
                    self._acquire(lock, mode)
                fcntl.flock(queue, fcntl.LOCK_UN)
        self._mode = mode

    def timed_switch(self, mode: int) -> float:
        """Gives the seconds that it waited."""
        started = time.monotonic()
        self.switch(mode)
        return time.monotonic() - started

    def _acquire(self, descriptor: int, mode: int) -> None:
        while True:
            try:
                return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                self._heartbeat()
                time.sleep(0.002)
