"""Unpack 4-bit codes, low half of each byte first, with a zero point of 8 and a scale for each group."""

import torch

contract = {"family": "quantisation", "level": 2, "split": "test", "dtypes": ["float32", "float16", "bfloat16"]}
rows, groups, group_bytes = 8192, 32, 64


class Model(torch.nn.Module):
    def forward(self, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
        return ((codes.float() - 8) * scales.float()[..., None]).flatten(1).to(scales.dtype)


def get_inputs() -> list[torch.Tensor]:
    packed = torch.randint(256, (rows, groups, group_bytes), dtype=torch.uint8)
    return [packed, torch.rand(rows, groups, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
