"""PyTorch forgives a size of 1 where two sizes must agree, so a reference may accept a shape that no caller means."""

from collections import defaultdict
from typing import Any

import torch

aten = torch.ops.aten
_Sizes = tuple[torch.Size, list[torch.Size]]  # Of a result, and of its operands.


class Broadcasts:
    """What one run of a reference has lined up, operator by operator."""

    def __init__(self) -> None:
        self._calls = defaultdict[Any, list[_Sizes]](list)

    def note(self, func: Any, args: Any, result: Any) -> None:
        lines_up = torch.Tag.pointwise in func.tags or func.overloadpacket in (aten.expand, aten.copy_)
        if lines_up and isinstance(result, torch.Tensor):
            self._calls[func].append((result.shape, [x.shape for x in args if isinstance(x, torch.Tensor)]))

    def beyond(self, own: "Broadcasts") -> bool:
        """Whether it broadcasts an axis that is whole in `own`. Loops may defeat the pairing."""
        return any(
            _stretches(*pair)
            for func, calls in self._calls.items()
            if len(calls) == len(own._calls.get(func, ()))
            for pair in zip(calls, own._calls[func], strict=True)
        )


def _stretches(call: _Sizes, own: _Sizes) -> bool:
    """One to many, as a table of one row meets several tokens, or one to none, as a token is written past the end."""
    (result, operands), (own_result, own_operands) = call, own
    return len(result) == len(own_result) and any(
        size == 1 != whole and own_size == own_whole and (own_size > 1 or not whole)
        for operand, own_operand in zip(operands, own_operands, strict=False)
        if len(operand) == len(own_operand)
        for size, own_size, whole, own_whole in zip(
            *map(reversed, (operand, own_operand, result, own_result)), strict=False
        )
    )
