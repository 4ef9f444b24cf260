"""One judge of a pool. It starts on first use, and again after it is lost."""

import threading
import time
from typing import Any

from kernel_contract.core.errors import Unscorable
from kernel_contract.core.probe import Probe
from kernel_contract.core.settings import Settings
from kernel_contract.pool.connection import Connection, JudgeLost
from kernel_contract.pool.recent import RecentTasks

_WITH_CARE = ("verify", "check_task")
_MOST_RESTARTS = 4
_REMEMBERED_TASKS = 64


class Member:
    def __init__(self, settings: Settings, hazards: dict[int, frozenset[Probe]]) -> None:
        """`hazards` is shared by the pool. For a task that has cost a judge, it holds the probes that did it."""
        self.settings, self._hazards = settings, hazards
        self.tasks = RecentTasks(_REMEMBERED_TASKS)
        self._connection: Connection | None = None
        self._aborted = False
        self._starting = threading.Lock()

    @property
    def started(self) -> bool:
        return self._connection is not None

    def call(self, method: str, *arguments: Any) -> Any:
        """Arguments, if there are any, begin with the task's name and source."""
        if not arguments:
            return self._call(method)
        task = hash(arguments[1])
        self.tasks.add(task)
        if method not in _WITH_CARE:
            return self._call(method, *arguments)
        started, restarts = time.monotonic(), 0
        while True:
            try:
                fields = self._call(method, *arguments, self._hazards.get(task))
                ran = "gates" in fields
                return fields | {"seconds": round(time.monotonic() - started, 3)} if ran else fields
            except JudgeLost as lost:
                # Most often the reference has faulted on a probe, which is then no probe for this task.
                self._hazards[task] = self._hazards.get(task, frozenset()) | lost.probes
                restarts += 1
                if restarts > (_MOST_RESTARTS if lost.probes else 1):
                    raise

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._starting:
            if self._aborted:
                raise Unscorable("the verifier was closed")
            if self._connection is None or not self._connection.usable:
                self._connection = Connection(self.settings)
        return self._connection.call(method, *arguments)

    def abort(self) -> None:
        """From any thread. A call in progress ends as unscored."""
        with self._starting:
            self._aborted = True
            if self._connection:
                self._connection.interrupt()

    def dismiss(self) -> None:
        """Ask an idle judge to end, without waiting for it."""
        self._aborted = True
        if self._connection:
            self._connection.dismiss()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
