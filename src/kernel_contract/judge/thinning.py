"""Settle a huge case by the honest errors of a part of its batch. Noisy runs on all of it take most of a card.

Where the reference treats the rows of a batch apart, honest errors in some rows are honest errors of the case. So the
tolerance that they give is no wider than the case's own, up to the luck of the draw, and a result within it is right.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch.utils._pytree import tree_map_only

from kernel_contract.core.tensors import is_real, leaves, same_bits
from kernel_contract.judge.bounds import INDEXING
from kernel_contract.judge.honest import HonestRuns
from kernel_contract.judge.reference import Arguments, Reference
from kernel_contract.numerics.tolerance import Deviation
from kernel_contract.tasks.task import Task

_LEAST_BYTES, _ONE_IN, _MOST_RUNS = 1 << 30, 16, 4


@dataclass(frozen=True)
class Thinned:
    given: Arguments
    expected: list[torch.Tensor]
    share: float  # Of the batch's rows.

    def settles(self, honest: HonestRuns, place: int, found: Deviation) -> bool:
        """By its own honest runs, whether a result that is so far from the case's is right. False proves nothing."""
        tolerances = (honest.tolerances[place].at_least(self.share) for _ in islice(honest.steps(), 1 + _MOST_RUNS))
        return any(tolerance.excess(found) is None for tolerance in tolerances)


def thin(task: Task, reference: Reference, given: Arguments, expected: list[torch.Tensor]) -> Thinned | None:
    """None if no part can stand for this case."""
    if not _may_be_thinned(task, reference, given, expected):
        return None
    rows = len(expected[0])

    def thinned(x: torch.Tensor) -> torch.Tensor:
        return x[::_ONE_IN].contiguous() if x.dim() and len(x) == rows else x

    part, wanted = replace(given, inputs=tree_map_only(torch.Tensor, thinned, given.inputs)), [*map(thinned, expected)]
    # The second run shows that the oracle's results are the expected ones, from which deviations are measured.
    if not all(_gives(run, part, wanted) for run in (reference.run, reference.run_wide)):
        return None
    return Thinned(part, wanted, len(wanted[0]) / rows)


def _may_be_thinned(task: Task, reference: Reference, given: Arguments, expected: list[torch.Tensor]) -> bool:
    """Products differ with their size, and with their oracle. An index into a thinned table would end the context."""
    inputs = leaves(given.inputs)
    if task.traits.products or task.study.operators & INDEXING or task.problem.contract.fused or given.cotangents:
        return False
    batches = {y.shape[:1] for y in expected}
    like_the_oracles = all(y.dtype == reference.wide_dtype for y in expected)
    huge = sum(x.nbytes for x in inputs) >= _LEAST_BYTES and all(map(is_real, inputs))
    return huge and like_the_oracles and len(batches) == 1 and batches.pop() > (1,)


def _gives(run: Callable[[Arguments], list[torch.Tensor]], part: Arguments, wanted: list[torch.Tensor]) -> bool:
    with suppress(Exception):  # The reference may know the batch's size.
        return all(same_bits(*pair) for pair in zip(run(part), wanted, strict=True))
    return False
