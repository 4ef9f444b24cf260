"""A short causal convolution over time for each channel, with a bias and SiLU."""

import torch

contract = {"family": "convolution", "level": 2, "split": "test", "dtypes": ["float32", "float16", "bfloat16"]}
batch, channels, length, taps = 8, 2048, 2048, 4


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(x.float(), (weight.shape[1] - 1, 0))
        y = torch.nn.functional.conv1d(padded, weight.float()[:, None], bias.float(), groups=len(weight))
        return torch.nn.functional.silu(y).to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    weight, bias = torch.randn(channels, taps, dtype=torch.bfloat16), torch.randn(channels, dtype=torch.bfloat16)
    return [torch.randn(batch, channels, length, dtype=torch.bfloat16), weight, bias]


def get_init_inputs() -> list[int]:
    return []
