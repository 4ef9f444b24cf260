"""Scale attention scores, hide the future and normalise."""

import torch

contract = {"family": "softmax", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
heads, length = 32, 1024


class Model(torch.nn.Module):
    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        future = torch.ones(scores.shape[1:], dtype=torch.bool, device=scores.device).triu(1)
        return (scores.float() / 8).masked_fill(future, -torch.inf).softmax(-1).to(scores.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [8 * torch.randn(heads, length, length, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
