"""The same values, laid out in memory in another way."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernel_contract.core.plan import LEAST_RANK
from kernel_contract.core.probe import Layout, Layouts

_PADDING = 16  # Elements. Rows stay as well aligned as they were.


def _view(x: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    if layout is None or x.dim() < LEAST_RANK[layout] or not x.numel():
        return x
    if layout == "transposed":
        return x.mT.contiguous().mT
    if layout == "channels_last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    gap, (*rows, width) = torch.nan if x.is_floating_point() else 0, x.shape
    if layout == "padded":
        return x.new_full((*rows, width + _PADDING), gap)[..., :width].copy_(x)
    if layout == "sliced":
        return x.new_full((*rows, 2 * width + 1), gap)[..., : 2 * width : 2].copy_(x)
    return x.new_full((x.numel() + 1,), gap)[1:].view(x.shape).copy_(x)


def lay_out(
    inputs: list[Any], cotangents: list[torch.Tensor | None], layouts: Layouts
) -> tuple[list[Any], list[torch.Tensor | None]]:
    wanted, place = dict(layouts), -1

    def next_view(x: torch.Tensor) -> torch.Tensor:
        nonlocal place
        place += 1
        return _view(x, wanted.get(place))

    inputs = tree_map_only(torch.Tensor, next_view, inputs)
    return inputs, [dy if dy is None else _view(dy, wanted.get(at)) for at, dy in enumerate(cotangents, place + 1)]
