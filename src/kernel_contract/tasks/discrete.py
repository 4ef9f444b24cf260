"""Recognise masks, lengths and positions among a task's inputs, and give them other patterns."""

import re

import torch

from kernel_contract.tasks.distributions import runs
from kernel_contract.tasks.sources import End
from kernel_contract.tasks.weights import is_uniform

ENDS: dict[str, End] = {"lowest": "lowest", "highest": "highest", "huge_lowest": "lowest", "huge_highest": "highest"}
# What a mask holds in its runs. Nothing says which of its two values hides an element.
RUNS = {"runs_off": False, "runs_on": True, "huge_lowest": False, "huge_highest": True}
_MASK = re.compile("mask|keep|valid|pad|label|target|done|flag")
_BORDERS = re.compile(r"\bcu_|indptr|cumul")
_HIDES = -1e4


def is_binary(x: torch.Tensor) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def is_named_mask(name: str, x: torch.Tensor) -> bool:
    return is_binary(x) and bool(_MASK.search(name))


def is_additive_mask(x: torch.Tensor) -> bool:
    if not x.is_floating_point() or x.element_size() == 1 or not x.numel():
        return False
    return bool(x.min() <= _HIDES) and bool(((x == 0) | (x == x.min())).all())


def is_mask(name: str, x: torch.Tensor) -> bool:
    return is_binary(x) and bool(x.dtype == torch.bool or x.is_floating_point() or _MASK.search(name))


def counts_up(x: torch.Tensor) -> bool:
    return not x.is_floating_point() and x.shape[-1] > 2 and bool((x.diff() == 1).all())


def is_named_borders(name: str) -> bool:
    return bool(_BORDERS.search(name))


def has_pattern(name: str, x: torch.Tensor) -> bool:
    """Ask this at an ordinary size. At a tiny one, the borders of packed sequences may be 0, 1, 2 too."""
    if is_mask(name, x):
        return True
    plain = not x.is_floating_point() and (is_uniform(x) or bool((x.diff() == 1).all()))
    return plain and not is_named_borders(name)


def without_pattern(name: str, x: torch.Tensor, values: str) -> torch.Tensor:
    """A mask, lengths or positions that `get_inputs` makes in one pattern, with other values from their range."""
    if is_mask(name, x):
        if values in ENDS:
            return torch.full_like(x, values == "highest")
        return (x.bool() ^ (torch.rand(x.shape, device=x.device) < 0.3)).to(x.dtype)
    if values in ENDS or x.is_floating_point() or not x.numel():
        return x
    if is_uniform(x) and (most := int(x.max())) >= 0:
        return torch.randint_like(x, 1, most + 1) if most else torch.randint_like(x, 2)
    if bool((x.diff() == 1).all()):
        return x.gather(-1, torch.rand(x.shape, device=x.device).argsort(-1))  # Each row in an order of its own.
    return x


def in_runs(x: torch.Tensor, values: str, hidden: float | None) -> torch.Tensor:
    """`hidden` is an additive mask's other value. Under huge scores, only a row with one element left is stable."""
    where = runs(x, x.dim() - 1, longest=values in ENDS)
    return (where == RUNS[values]).to(x.dtype) if hidden is None else torch.zeros_like(x).masked_fill(where, hidden)
