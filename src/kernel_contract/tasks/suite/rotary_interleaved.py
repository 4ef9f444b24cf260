"""Rotary position embedding that pairs neighbours, with each token's angles looked up by its position."""

import torch

contract = {
    "family": "rotary",
    "level": 2,
    "split": "test",
    "dtypes": ["float32", "float16", "bfloat16"],
    "domain": {"angles": (-3.1416, 3.1416)},
}
tokens, heads, pairs, context = 8192, 32, 64, 2048


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        even, odd = x.float()[..., 0::2], x.float()[..., 1::2]
        cos, sin = angles[positions, None].cos(), angles[positions, None].sin()
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2).to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    x = torch.randn(tokens, heads, 2 * pairs, dtype=torch.bfloat16)
    return [x, torch.randint(context, (tokens,)), torch.randn(context, pairs)]


def get_init_inputs() -> list[int]:
    return []
