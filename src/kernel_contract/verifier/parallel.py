"""Run work on threads that mostly wait for judges, reading no further ahead than is needed."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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


def by_group(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int, group: Callable[[Item], Hashable]
) -> list[Result]:
    """The results, in order. A thread stays with one group, so that a pool can give it the judge that knows it.

    When none of that group is left, it joins the one with the most left for each thread.
    """
    left = defaultdict[Hashable, deque[int]](deque)
    for place, item in enumerate(items):
        left[group(item)].append(place)
    at_work, ended = Counter[Hashable](), deque[Hashable]()

    def places() -> Iterator[int]:
        while left:
            if not ended or (chosen := ended.popleft()) not in left:
                chosen = max(left, key=lambda each: len(left[each]) / (1 + at_work[each]))
            at_work[chosen] += 1
            yield left[chosen].popleft() if len(left[chosen]) > 1 else left.pop(chosen)[0]

    results = {}
    for place, result in as_finished(lambda place: (place, work(items[place])), places(), threads):
        results[place] = result
        ended.append(group(items[place]))
        at_work[ended[-1]] -= 1
    return [results[place] for place in range(len(items))]
