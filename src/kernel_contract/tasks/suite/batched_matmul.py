"""A batch of independent matrix products."""

import torch

contract = {"family": "matmul", "level": 3, "split": "train", "dtypes": ["float16", "bfloat16"]}
batch, m, n, k = 32, 1024, 768, 512


class Model(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.bmm(a, b)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, m, k, dtype=torch.bfloat16), torch.randn(batch, k, n, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
