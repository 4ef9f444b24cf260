"""Layer normalisation with a gain and a bias."""

import torch

contract = {
    "family": "norm",
    "level": 2,
    "split": "train",
    "dtypes": ["float32", "float16", "bfloat16"],
    "backward": True,
}
tokens, hidden = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps=1e-5)


def get_inputs() -> list[torch.Tensor]:
    return [
        torch.randn(tokens, hidden, dtype=torch.bfloat16),
        *(torch.randn(hidden, dtype=torch.bfloat16) for _ in range(2)),
    ]


def get_init_inputs() -> list[int]:
    return []
