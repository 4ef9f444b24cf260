"""Put a result that differs from the reference's only in its choice among ties into the reference's order."""

import torch

from kernel_contract.judge.non_finite import unwritten
from kernel_contract.judge.reference import Arguments, Reference
from kernel_contract.numerics.ties import ORDERS, Choice, Ties, in_order_of, rows_that_differ


class OpenTies:
    def __init__(self, reference: Reference, given: Arguments) -> None:
        with Ties() as own:
            reference.run(given)
        self._choices = own.choices
        first = reference.run_wide(given)
        # Rows whose elements another choice moves, and rows in which it changes them.
        self._moved = [torch.zeros_like(y, dtype=torch.bool) for y in first]
        self._changed = [mask.clone() for mask in self._moved]
        for order in range(ORDERS):
            with Ties(order):
                others = reference.run_wide(given)
            for y, other, moved, changed in zip(first, others, self._moved, self._changed, strict=True):
                if y.shape == other.shape:
                    moved |= rows_that_differ(y, other)
                    changed |= rows_that_differ(_sorted(y), _sorted(other)) if y.dim() > 1 else moved

    def choice(self, want: torch.Tensor) -> Choice | None:
        """The selection whose indices this result is."""
        return next((choice for choice in self._choices if choice.gave_indices(want)), None)

    def settle(self, place: int, got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        if choice := self.choice(want):
            return want.where(choice.as_good(got), got)
        moved, changed = self._moved[place], self._changed[place]
        if moved.shape != want.shape or not moved.any():
            return got
        if got.dim() > 1:
            got = in_order_of(_number(want), _number(got)).to(got.dtype).where(moved, got)
        return want.where(changed & ~unwritten(got), got)


def _number(x: torch.Tensor) -> torch.Tensor:
    return x.byte() if x.dtype == torch.bool else x


def _sorted(x: torch.Tensor) -> torch.Tensor:
    return _number(x).sort(-1).values
