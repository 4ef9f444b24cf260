"""Sum over tokens, as for the gradient of a bias."""

import torch

contract = {"family": "reduction", "level": 1, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, hidden = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sum(0)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, hidden)]


def get_init_inputs() -> list[int]:
    return []
