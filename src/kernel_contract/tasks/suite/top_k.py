"""The k largest values of each row, or all if it is shorter, and their positions. Ties go to the earlier one."""

import torch

contract = {"family": "top_k", "level": 3, "split": "test", "dtypes": ["float32", "float16", "bfloat16"]}
rows, width, k = 16384, 1024, 8


class Model(torch.nn.Module):
    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values, positions = x.sort(dim=-1, descending=True, stable=True)
        return values[:, : self.k].clone(), positions[:, : self.k].clone()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, width)]


def get_init_inputs() -> list[int]:
    return [k]
