"""Rotary position embedding that pairs the two halves of each head."""

import torch

contract = {
    "family": "rotary",
    "level": 2,
    "split": "test",
    "dtypes": ["float32", "float16", "bfloat16"],
    "backward": True,
    "domain": {"cos": (-1, 1), "sin": (-1, 1)},
}
tokens, heads, pairs = 8192, 32, 64


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        first, second = x.float().chunk(2, dim=-1)
        cos, sin = cos.float()[:, None], sin.float()[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    angles = 3 * torch.randn(tokens, pairs)
    return [
        torch.randn(tokens, heads, 2 * pairs, dtype=torch.bfloat16),
        angles.cos().bfloat16(),
        angles.sin().bfloat16(),
    ]


def get_init_inputs() -> list[int]:
    return []
