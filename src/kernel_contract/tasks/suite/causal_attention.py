"""Causal self-attention."""

import torch

contract = {
    "family": "attention",
    "level": 4,
    "split": "train",
    "dtypes": ["float16", "bfloat16"],
    "backward": True,
    "fixed": ["head_size"],
    "spread": 2,
}
batch, heads, length, head_size = 4, 8, 1024, 64


class Model(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, -torch.inf).softmax(-1).to(v.dtype) @ v


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, heads, length, head_size, dtype=torch.bfloat16) for _ in range(3)]


def get_init_inputs() -> list[int]:
    return []
