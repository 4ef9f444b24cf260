"""The most recent verdicts. A candidate that is being judged counts too, so its repeats wait for it."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

from cachetools import LRUCache

from kernel_contract.core.jobs import Judged, Verify
from kernel_contract.verifier.pool import Abandoned


class VerdictCache:
    def __init__(self, size: int) -> None:
        self._entries, self._lock = LRUCache[bytes, Future[Judged]](size), threading.Lock()

    def get(self, job: Verify, judge: Callable[[Verify], Judged]) -> Judged:
        """An exception from `judge`, which is how unscored comes, is not kept."""
        if not self._entries.maxsize:
            return judge(job)
        key, new = (
            hashlib.sha256(ascii((job.source, job.reply, job.seed, job.gates)).encode()).digest(),
            Future[Judged](),
        )
        with self._lock:
            found = self._entries.setdefault(key, new)
        if found is not new:
            if isinstance(found.exception(), Abandoned):  # By another client.
                return self.get(job, judge)
            return Judged(found.result().verdict.model_copy(update={"seconds": 0.0}))
        try:
            new.set_result(judge(job))
        except BaseException as error:
            with self._lock:
                self._entries.pop(key, None)
            new.set_exception(error)
        return new.result()
