"""Add a bias, then apply the exact GELU."""

import torch

contract = {"family": "activation", "level": 1, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, hidden = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(x.float() + bias.float()).to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, hidden, dtype=torch.bfloat16), torch.randn(hidden, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
