"""The borders of packed sequences, where `get_inputs` makes them in one pattern: sorted, up to the number of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from kernel_contract.tasks import discrete


def _end_at(x: torch.Tensor, total: int) -> bool:
    return bool(len(x) and x[-1] == total and (x.diff() >= 0).all())


@dataclass(frozen=True)
class Borders:
    place: int  # Among the inputs.
    totals: tuple[tuple[int, int], ...]  # The inputs and axes that may count the tokens.

    def hold(self, inputs: list[Any]) -> bool:
        """At other sizes they may not. A reference's slices forgive that, and a right kernel need not."""
        return any(_end_at(inputs[self.place], inputs[place].shape[axis]) for place, axis in self.totals)

    def are_free(self, inputs: list[Any], arguments: Iterable[Any]) -> bool:
        """False if a kernel may be told the longest sequence, by a number or by a tensor's size."""
        x = inputs[self.place]
        longest, total = int(x.diff(prepend=x.new_zeros(1)).max()), int(x[-1])
        numbers = [each for each in (*inputs, *arguments) if type(each) is int]
        sizes = {size for each in inputs if isinstance(each, torch.Tensor) and each is not x for size in each.shape}
        return longest not in sizes and not any(longest <= number < total for number in numbers)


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
    return Borders(place, totals) if totals and (x[0] == 0 or discrete.is_named_borders(name)) else None


def moved(x: torch.Tensor) -> torch.Tensor:
    """Each inner border goes less than halfway to a neighbour, so that no sequence becomes empty."""
    reach = ((x.diff() - 1) // 2).clamp(min=0)
    back, on = reach[:-1], reach[1:]
    steps = torch.randint(1 << 30, back.shape, device=x.device) % (back + on + 1) - back
    return torch.cat([x[:1], (x[1:-1] + steps).to(x.dtype), x[1:][-1:]])
