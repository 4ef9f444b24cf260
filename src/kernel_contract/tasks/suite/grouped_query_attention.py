"""Causal attention in which each group of neighbouring query heads shares one key and value head."""

import torch

contract = {
    "family": "attention",
    "level": 4,
    "split": "train",
    "dtypes": ["float16", "bfloat16"],
    "fixed": ["head_size"],
    "spread": 2,
}
batch, key_heads, group, length, head_size = 2, 4, 4, 1024, 128


class Model(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, -torch.inf).softmax(-1).to(v.dtype) @ v


def get_inputs() -> list[torch.Tensor]:
    q = torch.randn(batch, key_heads * group, length, head_size, dtype=torch.bfloat16)
    return [q, *(torch.randn(batch, key_heads, length, head_size, dtype=torch.bfloat16) for _ in range(2))]


def get_init_inputs() -> list[int]:
    return []
