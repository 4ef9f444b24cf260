"""A linear layer on one token, as in decoding."""

import torch

contract = {"family": "matmul", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
outputs, inputs = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return weight @ x


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(outputs, inputs, dtype=torch.bfloat16), torch.randn(inputs, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
