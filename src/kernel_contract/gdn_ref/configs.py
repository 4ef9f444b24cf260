"""Tile sizes and launch options, chosen on Hopper. They follow from the sizes and dtype, so nothing autotunes."""

from typing import NamedTuple

import torch

from kernel_contract.gdn_ref.geometry import Geometry

_SLOTS_TO_FILL_A_GPU = 128


class Config(NamedTuple):
    edge_keys: int
    pair_keys: int
    pair_stages: int
    scan_stages: int
    value_values: int
    value_stages: int
    key_keys: int
    key_stages: int
    key_warps: int = 4
    key_registers: int | None = None
    value_warps: int = 4
    pair_warps: int = 4
    edge_stages: int = 1
    edge_warps: int = 4
    tma: int = 1


CHANNEL_DECAY = Config(32, 32, 1, 3, 64, 1, 32, 3)
SCALAR_DECAY = Config(128, 128, 1, 3, 64, 1, 32, 3)
WIDE = Config(32, 32, 1, 1, 32, 1, 32, 1)


def needs_fp32(dtype: torch.dtype, geometry: Geometry, *, erases: bool, scalar_decay: bool) -> bool:
    """Whether the work tensors must be fp32. Otherwise they have 16 bits."""
    return (
        dtype != torch.bfloat16  # Decayed values would underflow fp16.
        # Short keys are far from orthogonal, so T is far from I, and it would magnify bf16's roundings.
        or (erases and geometry.key_size < 64)
        # A scalar decay's gradient varies slowly. In a small call all of it can be near 0, while its error is not.
        or (scalar_decay and geometry.slots < _SLOTS_TO_FILL_A_GPU)
    )
