"""What a Verifier needs of its judges, wherever they are."""

import threading
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any, Protocol

from cachetools import LRUCache

from kernel_contract.core.jobs import Answer, Job, SeededJob, TaskJob

# Set on a thread that works for a client who may go away. Its jobs are then dropped when their turn comes.
client_gone: ContextVar[threading.Event | None] = ContextVar("client_gone", default=None)


class Abandoned(Exception):
    pass


def check_wanted() -> None:
    if (gone := client_gone.get()) and gone.is_set():
        raise Abandoned


class Pool(Protocol):
    @property
    def size(self) -> int: ...

    def run(self, job: Job[Answer]) -> Answer:
        """Do it on a free judge, waiting for one if need be. Raises Unscorable."""

    def close(self, *, abort: bool = False) -> None:
        """Wait for jobs in progress, or with `abort` end them."""


class Warmth:
    """The tasks and oracles that a judge, or a station of judges, may still have in its caches."""

    def __init__(self, most: int) -> None:
        self._recent = LRUCache[Hashable, None](2 * most)

    @staticmethod
    def _keys(job: Job[Any]) -> list[Hashable]:
        task = [hash(job.source)] if isinstance(job, TaskJob) else []
        return [*task, (*task, job.seed)] if isinstance(job, SeededJob) else [*task]

    def add(self, job: Job[Any]) -> None:
        self._recent.update(dict.fromkeys(self._keys(job)))

    def of(self, job: Job[Any]) -> int:
        """2 if it has the job's oracle, 1 if only its task, and otherwise 0."""
        return sum(key in self._recent for key in self._keys(job))
