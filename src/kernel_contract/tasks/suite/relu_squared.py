"""Squared ReLU."""

import torch

contract = {
    "family": "activation",
    "level": 1,
    "split": "train",
    "dtypes": ["float32", "float16", "bfloat16"],
    "backward": True,
}
tokens, hidden = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x).square()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, hidden, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
