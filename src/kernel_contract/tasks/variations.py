"""Which other arguments are worth a probe. They are tried on the host, where one out of range costs no CUDA context."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_contract.core.probe import Scalars
from kernel_contract.tasks import scalars
from kernel_contract.tasks.problem import Problem

_MOST_EXTREMES = 8


@dataclass(frozen=True)
class Variations:
    settings: tuple[Scalars, ...] = ()
    extremes: tuple[Scalars, ...] = ()


class _Singularities(TorchDispatchMode):
    """Counts the quotients, roots and logarithms that are not finite, whether or not a result shows it."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__.startswith(("div", "reciprocal", "rsqrt", "sqrt", "log", "pow")):
            self.count += isinstance(result, torch.Tensor) and not bool(result.isfinite().all())
        return result


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape or not torch.equal(first.isfinite(), second.isfinite()):
        return 1
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return float((first - second).norm() / first.norm().clamp(min=1e-300))


def vary(
    problem: Problem, own: dict[str, scalars.Number], run: Callable[[Scalars], list[torch.Tensor]] | None
) -> Variations:
    """`run` gives all that the reference gives under a setting. None if it is too large to try."""

    @cache
    def results(changes: Scalars) -> tuple[list[torch.Tensor], int] | None:
        with suppress(Exception), _Singularities() as singular:
            return (run(changes), singular.count) if run else None
        return None

    def effect(changes: Scalars) -> float:
        if (before := results(changes[:-1])) is None:
            return type(changes[-1][1]) is float
        if (after := results(changes)) is None:
            return 0
        return max(map(_distance, before[0], after[0])) if len(before[0]) == len(after[0]) else 1

    def regular(changes: Scalars) -> bool:
        """A temperature of 0, say, is no value that a kernel owes anything at."""
        before, after = results(()), results(changes)
        return bool(before and after and after[1] <= before[1] and effect(changes))

    extremes = filter(regular, dict.fromkeys(scalars.extremes(problem, own)))
    return Variations(scalars.settings(problem, own, effect), tuple(islice(extremes, _MOST_EXTREMES)))
