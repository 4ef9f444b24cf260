"""A linear layer with its bias and a tanh GELU."""

import torch

contract = {"family": "matmul", "level": 3, "split": "train", "dtypes": ["float16", "bfloat16"]}
tokens, inputs, outputs = 4096, 1024, 3072


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(torch.nn.functional.linear(x, weight, bias), approximate="tanh")


def get_inputs() -> list[torch.Tensor]:
    weight = torch.randn(outputs, inputs, dtype=torch.bfloat16) / inputs**0.5
    return [torch.randn(tokens, inputs, dtype=torch.bfloat16), weight, torch.randn(outputs, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
