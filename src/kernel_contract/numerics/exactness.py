"""Decide whether a computation on integers is exact in every order, so that it needs no tolerance at all."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernel_contract.core.tensors import computable
from kernel_contract.numerics import operators
from kernel_contract.numerics.precision import Precision

_EXACT_ON_INTEGERS = operators.SELECTIONS | operators.MATRIX_PRODUCTS | {"add", "sub", "rsub", "mul", "sum", "cumsum"}
_TF32_INTEGERS = 2**11


def _largest_integer(tensor: torch.Tensor) -> float:
    """The largest magnitude, or infinity unless every element is an integer."""
    if not tensor.numel():
        return 0.0
    tensor = computable(tensor)
    return float(tensor.abs().max()) if torch.equal(tensor, tensor.round()) else math.inf


def _floats(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


class Inexact(Exception):
    """It ends the run early."""


class Exactness(TorchDispatchMode):
    """Run the reference under this mode, then read `exact`."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self.exact = True
        self._precision = precision

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operators.name_of(func)
        result = func(*args, **(kwargs or {}))
        if self.exact and not func.is_view:
            defined = name in _EXACT_ON_INTEGERS or (name == "sort" and bool((kwargs or {}).get("stable")))
            self.exact = defined and self._fits(func, args, kwargs or {}, result)
            if not self.exact:
                raise Inexact
        return result

    def _fits(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        name, precision = operators.name_of(func), self._precision
        operands = [_largest_integer(tensor) for tensor in _floats(args)]
        stored = max(operands + [_largest_integer(tensor) for tensor in _floats(result)], default=0.0)
        if stored > 2 / torch.finfo(precision.dtype).eps:
            return False
        if not operators.is_reduction(name) or not operands:
            return True
        if name in operators.MATRIX_PRODUCTS and precision.tf32 and max(operands) > _TF32_INTEGERS:
            return False
        bound = operators.terms(func, args, kwargs) * math.prod(operands[-2:]) + operands[0]
        return bound <= 2 / torch.finfo(precision.accumulator).eps
