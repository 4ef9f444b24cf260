"""Symmetric int8 codes, with one scale for each row. Returns both."""

import torch

contract = {"family": "quantisation", "level": 2, "split": "test", "dtypes": ["float32"]}
tokens, hidden = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return (x / scale).round().nan_to_num(0).to(torch.int8), scale


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, hidden)]


def get_init_inputs() -> list[int]:
    return []
