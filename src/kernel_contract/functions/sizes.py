"""Name the sizes of example inputs, so that the gates can vary them."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

_LEAST_PASSED_SIZE = 8  # A smaller integer argument is an axis or a count, though it may equal a size.


@dataclass
class Sizes:
    """`x_1` is dimension 1 of `x`. Dimensions of one value, equally far from the last, are one size."""

    values: dict[str, int] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # For every dimension, the first that is the same size.
    fixed: list[str] = field(default_factory=list)
    # For each leaf of the inputs.
    dims: list[list[str | None]] = field(default_factory=list)
    bounds: list[tuple[list[str], int]] = field(default_factory=list)  # The sizes that its integers point into.


def sizes_of(names: list[str], inputs: list[Any]) -> Sizes:
    leaves = [
        (re.sub(r"\W+", "_", name + keystr(path)).rstrip("_"), leaf)
        for name, value in zip(names, inputs, strict=True)
        for path, leaf in tree_flatten_with_path(value)[0]
    ]
    sizes, first = Sizes(), dict[tuple[int, int], str]()
    for label, x in leaves:
        shape = x.shape if isinstance(x, torch.Tensor) else ()
        for dim, size in enumerate(shape):
            if size > 1:
                sizes.aliases[f"{label}_{dim}"] = name = first.setdefault((size, dim - len(shape)), f"{label}_{dim}")
                sizes.values[name] = size
        sizes.dims.append([sizes.aliases.get(f"{label}_{dim}") for dim in range(len(shape))])
    for (_, x), dims in zip(leaves, sizes.dims, strict=True):
        if type(x) is int and x >= _LEAST_PASSED_SIZE:
            dims += [name for name, size in sizes.values.items() if size == x][-1:]
        bounds, most = _pointed_into(x, sizes.values)
        sizes.bounds.append((bounds, most))
        if bounds and _has_structure(x):
            sizes.fixed += filter(None, (*dims, *bounds))
    return sizes


def _pointed_into(x: object, values: dict[str, int]) -> tuple[list[str], int]:
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.int32, torch.int64) or not x.numel():
        return [], 0
    highest = int(x.max())
    most = min((size for size in values.values() if size >= highest > 1), default=0)
    if most == highest and (x == 0).any() and not _has_structure(x):  # Indices, whose last happens to equal a size.
        most = min((size for size in values.values() if size > highest), default=most)
    return [name for name, size in values.items() if size == most], most


def _has_structure(x: torch.Tensor) -> bool:
    """Offsets or a permutation, which cutting or repeating would break."""
    if x.dim() != 1 or len(x) < 3:
        return False
    return bool(x[0] == 0 and (x.diff() >= 0).all()) or torch.equal(x.sort().values.cpu().long(), torch.arange(len(x)))
