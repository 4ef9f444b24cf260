"""The L2 norm of a whole gradient, for clipping."""

import torch

contract = {"family": "reduction", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
rows, columns = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.float().square().sum().sqrt()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list[int]:
    return []
