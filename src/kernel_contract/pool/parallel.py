"""Several judges side by side on one machine."""

import os
import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Self, TypeVar

from kernel_contract.pool.verifier import Verifier

Item = TypeVar("Item")
Result = TypeVar("Result")
# Each judge holds about 2 GB of a GPU in CUDA contexts alone.
_MOST_BY_DEFAULT = 8
_LOOK_AHEAD = 64


def default_size() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_BY_DEFAULT)


class Pool:
    """Copies of one verifier. Each starts its judge when it is first needed."""

    def __init__(self, template: Verifier, size: int) -> None:
        self._members = [template._one_of(size) for _ in range(size)]
        self._idle: queue.LifoQueue[Verifier] = queue.LifoQueue()
        for member in self._members:
            self._idle.put(member)
        self._threads = ThreadPoolExecutor(size)

    def map(self, work: Callable[[Verifier, Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Results in the order of `items`."""

        def on_a_member(item: Item) -> Result:
            member = self._idle.get()
            try:
                return work(member, item)
            finally:
                self._idle.put(member)

        futures = (self._threads.submit(on_a_member, item) for item in items)
        pending: deque[Future[Result]] = deque(islice(futures, _LOOK_AHEAD * len(self._members)))
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(futures, 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        with ThreadPoolExecutor(len(self._members)) as closing:
            closing.map(Verifier.close, self._members)
