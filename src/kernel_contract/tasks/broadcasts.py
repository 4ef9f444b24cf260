"""PyTorch forgives a size of 1 where two sizes must agree, so a reference may accept a shape that no caller means."""

from collections import defaultdict
from typing import Any

import torch

_Sizes = tuple[torch.Size, list[torch.Size]]  # Of a result, and of its operands.


class Broadcasts:
    """What one run of a reference has lined up, operator by operator."""

    def __init__(self) -> None:
        self._calls = defaultdict[Any, list[_Sizes]](list)
        self._writes_nothing = False

    def note(self, func: Any, args: Any, result: Any) -> None:
        if not isinstance(result, torch.Tensor):
            return
        self._writes_nothing |= func._schema.is_mutable and not result.numel()
        if torch.Tag.pointwise in func.tags or func.overloadpacket in (torch.ops.aten.expand, torch.ops.aten.copy_):
            self._calls[func].append((result.shape, [x.shape for x in args if isinstance(x, torch.Tensor)]))

    def beyond(self, own: "Broadcasts") -> bool:
        """Whether it stretches an axis that is whole in `own`, or writes past an end. Loops may defeat the pairing."""
        paired = (
            pair
            for func, calls in self._calls.items()
            if len(calls) == len(own._calls.get(func, ()))
            for pair in zip(calls, own._calls[func], strict=True)
        )
        return (self._writes_nothing and not own._writes_nothing) or any(_stretches(*pair) for pair in paired)


def _stretches(call: _Sizes, own: _Sizes) -> bool:
    (result, operands), (own_result, own_operands) = call, own
    return len(result) == len(own_result) and any(
        size == 1 and whole > 1 and own_size > 1
        for operand, own_operand in zip(operands, own_operands, strict=False)
        if len(operand) == len(own_operand)
        for size, own_size, whole in zip(operand[::-1], own_operand[::-1], result[::-1], strict=False)
    )
