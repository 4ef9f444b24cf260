"""Running totals along each row."""

import torch

contract = {
    "family": "scan",
    "level": 2,
    "split": "test",
    "dtypes": ["float32", "float16", "bfloat16"],
    "backward": True,
}
rows, length = 4096, 8192


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.float().cumsum(-1).to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(rows, length)]


def get_init_inputs() -> list[int]:
    return []
