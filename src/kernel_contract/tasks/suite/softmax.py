"""Softmax over the last dimension."""

import torch

contract = {
    "family": "softmax",
    "level": 2,
    "split": "train",
    "dtypes": ["float32", "float16", "bfloat16"],
    "backward": True,
}
tokens, hidden = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.softmax(x, dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [3 * torch.randn(tokens, hidden, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
