"""The borders of packed sequences, where `get_inputs` makes them in one pattern: sorted, up to the number of tokens."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from kernel_contract.core.probe import Shape
from kernel_contract.tasks import discrete
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.resizing import REACH

_PLACES = re.compile("offs|ends|ptr")  # These need no leading 0.
_VALUES = re.compile("edge|bucket|bin|threshold|level|knot")  # These end at a size only by chance.


def _end_at(x: torch.Tensor, total: int) -> bool:
    return bool(len(x) and x[-1] == total and (x.diff() >= 0).all())


@dataclass(frozen=True)
class Borders:
    place: int  # Among the inputs.
    totals: tuple[tuple[int, int], ...]  # The inputs and axes that may count the tokens.

    def hold(self, inputs: list[Any]) -> bool:
        """At other sizes they may not. A reference's slices forgive that, and a right kernel need not."""
        return any(_end_at(inputs[self.place], inputs[place].shape[axis]) for place, axis in self.totals)

    def moved(self, inputs: list[Any], problem: Problem, shape: Shape, *, far: bool) -> torch.Tensor:
        """Sequences hand tokens to each other, in pairs. If `far`, one takes all that it may."""
        x = inputs[self.place]
        if len(x) < 2 or not self.hold(inputs):
            return x
        leading = int(x[0] == 0)
        lengths = x.diff(prepend=x.new_zeros(1)).tolist()[leading:]
        least, most, step = self._allowed(max(lengths), inputs, problem, shape)
        order = torch.randperm(len(lengths), device="cpu").tolist()
        pairs = [(order[0], other) for other in order[1:]] if far else zip(order[::2], order[1::2], strict=False)
        for taker, giver in pairs:
            if (room := min(most - lengths[taker], lengths[giver] - least) // step) > 0:
                tokens = step * (room if far else 1 + int(torch.randint(room, (), device="cpu")))
                lengths[taker] += tokens
                lengths[giver] -= tokens
        return x.new_tensor([0] * leading + lengths).cumsum(0, dtype=x.dtype)

    def _allowed(self, longest: int, inputs: list[Any], problem: Problem, shape: Shape) -> tuple[int, int, int]:
        """The least and most that a length may be, and its step. An argument or a size may tell a kernel the most."""
        x, contract = inputs[self.place], problem.contract
        numbers = [each for each in (*inputs, *tree_flatten(problem.arguments(shape))[0]) if type(each) is int]
        sizes = [size for each in inputs if isinstance(each, torch.Tensor) and each is not x for size in each.shape]
        names = [name for name, size in (problem.literals | dict(shape)).items() if size == longest]
        bounds = [contract.domain.get(name, (None, None)) for name in names]
        limits = [*numbers, *(size for size in sizes if size == longest), *(high for _, high in bounds if high)]
        least = max((math.ceil(max(low, 0)) for low, _ in bounds if low is not None), default=1)
        most = int(min([REACH * longest, *(limit for limit in limits if limit >= longest)]))
        return least, most, math.lcm(*(contract.multiple_of.get(name, 1) for name in names))


def find(name: str, place: int, inputs: list[Any]) -> Borders | None:
    x = inputs[place]
    if x.dim() != 1 or len(x) < 2 or x.is_floating_point() or discrete.has_pattern(name, x):
        return None
    totals = tuple(
        (other, axis)
        for other, tokens in enumerate(inputs)
        if isinstance(tokens, torch.Tensor) and tokens.is_floating_point()
        for axis, size in enumerate(tokens.shape[:-1] or tokens.shape)
        if _end_at(x, size)
    )
    named = discrete.is_named_borders(name) or _PLACES.search(name)
    return Borders(place, totals) if totals and (named or (x[0] == 0 and not _VALUES.search(name))) else None
