"""Which dimensions of the example inputs are one size, and which only happen to be equal."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from itertools import combinations
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

Dim = tuple[int, int]  # A leaf of the inputs, and one of its dimensions.
Group = frozenset[Dim]
_LEAST_TO_HALVE, _MOST_SEARCHED, _LARGEST_GROUP = 4, 10, 5


def tied(reference: Callable[..., Any], inputs: list[Any]) -> list[Group]:
    """Dimensions of one value are one size if they are equally far from the last.

    In a square example that rule could keep a matrix square for ever, so there the reference is asked.
    """
    by_value = defaultdict[int, dict[int, Group]](dict)
    for leaf, x in enumerate(tree_flatten(inputs)[0]):
        for dim, size in enumerate(x.shape if isinstance(x, torch.Tensor) else ()):
            groups = by_value[size]
            groups[dim - x.dim()] = groups.get(dim - x.dim(), frozenset()) | {(leaf, dim)}
    own_copy = cache(lambda: copy.deepcopy(reference) if isinstance(reference, torch.nn.Module) else reference)
    halves = partial(_accepts_halved, own_copy, inputs)
    found = []
    for size, groups in by_value.items():
        usual = list(groups.values()) * (size > 1)
        if size >= _LEAST_TO_HALVE and _squares(frozenset().union(*usual)):
            refused = [group for group in usual if not halves(group)]
            usual = [group for group in usual if group not in refused] + _regrouped(refused, halves)
        found += usual
    return found


def _squares(group: Group) -> bool:
    return len({leaf for leaf, _ in group}) < len(group)


def _accepts_halved(reference: Callable[[], Callable[..., Any]], inputs: list[Any], group: Group) -> bool:
    flat, structure = tree_flatten(inputs)
    for leaf, dim in group:
        flat[leaf] = flat[leaf].narrow(dim, 0, flat[leaf].shape[dim] // 2)
    for leaf, x in enumerate(flat):
        if isinstance(x, torch.Tensor):  # An index out of range would cost the user their CUDA context.
            flat[leaf] = x.detach().clone() if x.is_floating_point() else torch.zeros_like(x)
    try:
        with torch.no_grad():
            reference()(*structure.unflatten(flat))
    except Exception:
        return False
    return True


def _regrouped(refused: list[Group], halves: Callable[[Group], bool]) -> list[Group]:
    """The least groups that can change on their own. They stay together as usual where that makes nothing square."""
    left = sorted(frozenset().union(*refused))
    parts: list[Group] = []
    for count in range(1, _LARGEST_GROUP + 1) if len(left) <= _MOST_SEARCHED else ():
        for group in map(frozenset, combinations(left, count)):
            if all(map(group.isdisjoint, parts)) and halves(group):
                parts.append(group)
    if sum(map(len, parts)) < len(left):
        return refused
    merged: list[Group] = []
    for part in parts:
        near = (other for other in merged if any(usual & other and usual & part for usual in refused))
        if other := next((other for other in near if not _squares(other | part)), None):
            merged.remove(other)
        merged.append(part | (other or frozenset()))
    return merged
