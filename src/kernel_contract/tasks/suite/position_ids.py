"""Number the real tokens of each padded sequence from 0. Padding, which is token 0, gets -1."""

import torch

contract = {"family": "scan", "level": 1, "split": "test", "dtypes": []}
batch, length = 2048, 8192


class Model(torch.nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        real = tokens != 0
        return (real.cumsum(-1) - 1).where(real, -1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(4, (batch, length))]


def get_init_inputs() -> list[int]:
    return []
