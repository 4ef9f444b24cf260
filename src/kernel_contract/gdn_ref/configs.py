"""Tile sizes and launch options, chosen on Hopper. They follow from the sizes and dtype, so nothing autotunes."""

from typing import NamedTuple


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


CHANNEL_DECAY = Config(32, 32, 1, 3, 64, 1, 32, 3)
SCALAR_DECAY = Config(128, 128, 1, 3, 64, 1, 32, 3)
WIDE = Config(32, 32, 1, 1, 32, 1, 32, 1)
