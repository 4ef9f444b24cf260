"""Name the sizes of example inputs, so that the gates can vary them."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from kernel_contract.functions.ties import Group

_LEAST_PASSED_SIZE = 8  # A smaller integer argument is an axis or a count, though it may equal a size.
_LENGTH = re.compile(r"(^|_)(seq|kv)?(len(gth)?s?|counts?)($|_)", re.IGNORECASE)
_INDEX = re.compile(r"(^|_)(ind(ex|ices)|idx|ids?|labels?|targets?|slots?|pos(itions)?)($|_)", re.IGNORECASE)
_OFFSETS = re.compile(r"(^|_)cu(m|_)|offset|ptr|start", re.IGNORECASE)
# The sizes that integers may point into, how far the highest stays below the least of them, and whether it may grow.
Bound = tuple[list[str], int, bool]


@dataclass
class Sizes:
    """`x_1` is dimension 1 of `x`."""

    values: dict[str, int] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # For every dimension, the first that is the same size.
    fixed: list[str] = field(default_factory=list)
    # For each leaf of the inputs.
    dims: list[list[str | None]] = field(default_factory=list)
    bounds: list[Bound] = field(default_factory=list)


def sizes_of(names: list[str], inputs: list[Any], groups: list[Group], highest: dict[str, float | None]) -> Sizes:
    """`highest` has the upper bounds that are declared."""
    leaves = [
        (name, re.sub(r"\W+", "_", name + keystr(path)).rstrip("_"), leaf)
        for name, value in zip(names, inputs, strict=True)
        for path, leaf in tree_flatten_with_path(value)[0]
    ]
    sizes, first = Sizes(), {member: min(group) for group in groups for member in group}
    for place, (_, label, x) in enumerate(leaves):
        shape = x.shape if isinstance(x, torch.Tensor) else ()
        for dim, size in enumerate(shape):
            if (place, dim) in first:
                leader, its_dim = first[place, dim]
                sizes.aliases[f"{label}_{dim}"] = name = f"{leaves[leader][1]}_{its_dim}"
                sizes.values[name] = size
        sizes.dims.append([sizes.aliases.get(f"{label}_{dim}") for dim in range(len(shape))])
    for (name, label, x), dims in zip(leaves, sizes.dims, strict=True):
        if type(x) is int and x >= _LEAST_PASSED_SIZE:
            dims += [name for name, size in sizes.values.items() if size == x][-1:]
        sizes.bounds.append(bound := _pointed_into(label, x, dims, sizes.values, highest.get(name)))
        if bound[0] and _structure(label, x, sizes.values):
            sizes.fixed += filter(None, (*dims, *bound[0]))
    return sizes


def _pointed_into(label: str, x: object, own: list[str | None], values: dict[str, int], top: float | None) -> Bound:
    """Where that is in doubt, the integers stay within every size that could hold them."""
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.int32, torch.int64) or not x.numel():
        return [], 0, False

    def named(*wanted: float) -> list[str]:
        found = [name for name, size in values.items() if size in wanted]
        return [name for name in found if name not in own] or found

    highest, length = int(x.max()), bool(_LENGTH.search(label))
    larger = [size for size in values.values() if size > highest]
    for gap in (0, 1) if length else (1, 0):
        if top is not None and named(top + gap):
            return named(top + gap), gap, True
    if structure := _structure(label, x, values):
        return named(highest + (structure == "permutation")), int(structure == "permutation"), False
    if named(highest) and (length or not larger or not (x == 0).any()):
        return named(highest), 0, True
    bounds = named(*larger) * (highest > 0)
    near = highest > 1 and (2 * highest >= min(larger, default=0) or _INDEX.search(label))
    return bounds, int(not length), top is None and bool(near or length)


def _structure(label: str, x: torch.Tensor, values: dict[str, int]) -> str | None:
    """What cutting or repeating would break. Indices and lengths may merely happen to be in order."""
    if x.dim() != 1 or len(x) < 3:
        return None
    if torch.equal(x.sort().values.cpu().long(), torch.arange(len(x))):
        return None if _INDEX.search(label) and max(values.values()) > len(x) else "permutation"
    rises = bool(x[0] == 0 and (x.diff() >= 0).all()) and int(x[-1]) in values.values()
    return "offsets" if rises and (_OFFSETS.search(label) or not _LENGTH.search(label)) else None
