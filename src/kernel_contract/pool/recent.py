"""The tasks that a judge, or a station of judges, may still have in its caches."""

from collections import OrderedDict


class RecentTasks:
    def __init__(self, most: int) -> None:
        self._most = most
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def __contains__(self, task: object) -> bool:
        return task in self._hashes

    def add(self, task: int) -> None:
        self._hashes[task] = None
        self._hashes.move_to_end(task)
        if len(self._hashes) > self._most:
            self._hashes.popitem(last=False)
