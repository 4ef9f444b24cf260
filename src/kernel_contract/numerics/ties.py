"""Where PyTorch does not define which of two equal values it takes, as in `topk`, any valid answer is right."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_contract.numerics import operators

ORDERS = 6


def _equal(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | ((first != first) & (second != second))


@dataclass(frozen=True)
class Choice:
    """One selection that the reference made."""

    among: torch.Tensor
    dim: int
    indices: torch.Tensor  # With as many dimensions as `among`.
    ordered: bool

    def gave_indices(self, output: torch.Tensor) -> bool:
        alike = not output.is_floating_point() and output.numel() == self.indices.numel()
        return alike and torch.equal(output.reshape(self.indices.shape).long(), self.indices)

    def malformed(self, got: torch.Tensor) -> torch.Tensor:
        """Indices that are out of range or repeated, which no rounding explains."""
        indices = got.reshape(self.indices.shape).long()
        rising, order = indices.sort(dim=self.dim, stable=True)
        repeated = rising.diff(dim=self.dim, prepend=rising.narrow(self.dim, 0, 1) - 1) == 0
        outside = (indices < 0) | (indices >= self.among.shape[self.dim])
        return (outside | repeated.scatter(self.dim, order, repeated)).view(got.shape)

    def as_good(self, got: torch.Tensor) -> torch.Tensor:
        """Well-formed indices that point at the values which the reference's do."""
        theirs = self.among.gather(self.dim, got.reshape(self.indices.shape).long())
        ours = self.among.gather(self.dim, self.indices)
        if self.ordered:
            return _equal(theirs, ours).view(got.shape)
        same = _equal(theirs.sort(self.dim).values, ours.sort(self.dim).values)
        return same.all(self.dim, keepdim=True).expand_as(same).reshape(got.shape)


class Ties(TorchDispatchMode):
    """Order 0 gives ties to the first, 1 to the last, and the others at random. None only records PyTorch's own."""

    def __init__(self, order: int | None = None) -> None:
        super().__init__()
        self._order = order
        self.choices: list[Choice] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not operators.has_open_ties(func, kwargs) or not args[0].dim() or not args[0].numel():
            return func(*args, **kwargs)
        x, named = args[0], operators.named_arguments(func, args, kwargs)
        dim, ordered = named.get("dim", -1), named.get("sorted", True)
        if self._order is None:
            values, indices = func(*args, **kwargs)
            full = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
            self.choices.append(Choice(x.detach(), dim, full.clone(), ordered))
            return values, indices
        shuffle = self._shuffle(x.shape[dim]).to(x.device)
        shuffled = x.index_select(dim, shuffle)
        if (name := operators.name_of(func)) in ("sort", "topk"):
            descending = named.get("largest", True) if name == "topk" else named.get("descending", False)
            result = shuffled.sort(dim=dim, descending=descending, stable=True)
            values, indices = (y.narrow(dim, 0, named.get("k", x.shape[dim])).contiguous() for y in result)
        else:
            values, indices = func(shuffled, *args[1:], **kwargs)
        if not ordered:
            mixed = self._shuffle(values.shape[dim]).to(x.device)
            values, indices = values.index_select(dim, mixed), indices.index_select(dim, mixed)
        return values, shuffle[indices]

    def _shuffle(self, count: int) -> torch.Tensor:
        assert self._order is not None
        if self._order < 2:
            return torch.arange(count).flip(0) if self._order else torch.arange(count)
        return torch.randperm(count, generator=torch.Generator().manual_seed(self._order))


def rows_that_differ(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """A few orders do not reach every tied element, so one that they move opens its whole row."""
    differs = ~_equal(first, second)
    if first.is_floating_point() and first.numel():  # Another order of terms moves the last bits of a sum.
        differs &= ~(
            (first - second).abs() < torch.finfo(first.dtype).eps ** 0.5 * first.nan_to_num(0, 0, 0).abs().max()
        )
    return differs.any(-1, keepdim=True).expand_as(differs) if differs.dim() > 1 else differs


def in_order_of(want: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """Each row of `got`, with its smallest element where `want` has its own, and so on."""
    return got.sort(-1).values.gather(-1, want.argsort(-1).argsort(-1))
