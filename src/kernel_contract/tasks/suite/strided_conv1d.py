"""A speech encoder's stem: 3 taps, stride 2 and one step of zero padding."""

import torch

contract = {"family": "convolution", "level": 3, "split": "test", "dtypes": ["float16", "bfloat16"]}
batch, inputs, outputs, length = 16, 512, 768, 2048


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.conv1d(x, weight, stride=2, padding=1)


def get_inputs() -> list[torch.Tensor]:
    return [
        torch.randn(batch, inputs, length, dtype=torch.bfloat16),
        torch.randn(outputs, inputs, 3, dtype=torch.bfloat16),
    ]


def get_init_inputs() -> list[int]:
    return []
