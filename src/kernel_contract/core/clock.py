"""Where a judge's time goes, and the time that counts against a limit."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_GAP = 1.0


class Elapsed:
    """For a loop that reads it often. A long gap between readings is a pause of the whole job, and counts little."""

    def __init__(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def read(self) -> float:
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, _LONGEST_GAP)
        return self._seconds

    def skip(self) -> None:
        """Leave out the time since the last reading."""
        self._last = time.monotonic()


class _Clock:
    """Each second counts once, under the innermost name. A judge works on one thread."""

    def __init__(self) -> None:
        self._spent = defaultdict[str, float](float)
        self._name, self._since = "references and comparison", time.monotonic()

    def switch(self, name: str) -> str:
        """Gives the name that was running."""
        before, now = self._name, time.monotonic()
        self._spent[before] += now - self._since
        self._name, self._since = name, now
        return before

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        before = self.switch(name)
        try:
            yield
        finally:
            self.switch(before)

    def spent_on(self, name: str) -> float:
        return self._spent.get(name, 0.0)

    def take(self) -> dict[str, float]:
        """The seconds since the last call."""
        self.switch(self._name)
        spent = dict(self._spent)
        self._spent.clear()
        return spent


clock = _Clock()
