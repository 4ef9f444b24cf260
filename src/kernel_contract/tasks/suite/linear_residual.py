"""An output projection that adds to the residual stream."""

import torch

contract = {"family": "matmul", "level": 3, "split": "train", "dtypes": ["float16", "bfloat16"]}
tokens, inputs, outputs = 4096, 3072, 2048


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return torch.addmm(residual, x, weight.T)


def get_inputs() -> list[torch.Tensor]:
    weight = torch.randn(outputs, inputs, dtype=torch.bfloat16) / inputs**0.5
    return [
        torch.randn(tokens, inputs, dtype=torch.bfloat16),
        weight,
        torch.randn(tokens, outputs, dtype=torch.bfloat16),
    ]


def get_init_inputs() -> list[int]:
    return []
