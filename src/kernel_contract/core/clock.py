"""Where a judge's time goes. Each second counts once, under the innermost name. A judge works on one thread."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class _Clock:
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

    def take(self) -> dict[str, float]:
        """The seconds since the last call."""
        self.switch(self._name)
        spent = dict(self._spent)
        self._spent.clear()
        return spent


clock = _Clock()
