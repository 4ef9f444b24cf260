"""Run work on threads that mostly wait for judges, reading no further ahead than is needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_LOOK_AHEAD = 64  # So that one slow item does not leave the other threads idle.


@contextmanager
def _futures(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Iterator[Future[Result]]]:
    executor = ThreadPoolExecutor(threads)
    try:
        yield (executor.submit(work, item) for item in items)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def in_order(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    with _futures(work, items, threads) as futures:
        pending = deque(islice(futures, _LOOK_AHEAD * threads))
        while pending:
            yield pending.popleft().result()
            pending.extend(islice(futures, 1))


def as_finished(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    with _futures(work, items, threads) as futures:
        pending = set(islice(futures, threads))
        while pending:
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda each: each.exception() is not None):
                yield future.result()
            pending.update(islice(futures, len(done)))
