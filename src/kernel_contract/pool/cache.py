"""The most recent verdicts. A candidate that is being judged counts too, so its repeats wait for it."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Fields = dict[str, Any]


class VerdictCache:
    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._entries: OrderedDict[bytes, Future[Fields]] = OrderedDict()

    def get(self, source: str, reply: str, seed: int, judge: Callable[[], Fields]) -> Fields:
        """An exception from `judge`, which is how unscored comes, is not kept."""
        if not self._size:
            return judge()
        key, new = hashlib.sha256(ascii((source, reply, seed)).encode()).digest(), Future[Fields]()
        with self._lock:
            found = self._entries.setdefault(key, new)
            self._entries.move_to_end(key)
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        if found is not new:
            return found.result() | {"seconds": 0.0}
        try:
            new.set_result(judge())
        except BaseException as error:
            with self._lock:
                self._entries.pop(key, None)
            new.set_exception(error)
        return new.result()
