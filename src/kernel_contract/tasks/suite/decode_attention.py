"""One query for each head, against the filled part of its key and value cache."""

import torch

contract = {
    "family": "attention",
    "level": 3,
    "split": "train",
    "dtypes": ["float32", "float16", "bfloat16"],
    "fixed": ["head_size"],
    "spread": 1,
}
batch, heads, capacity, head_size = 16, 16, 1024, 64


class Model(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        filled = (torch.arange(k.shape[2], device=q.device) < lengths[:, None])[:, None, :, None]
        scores = k.float() @ q.float()[..., None] * q.shape[-1] ** -0.5
        weights = scores.where(filled, -torch.inf).softmax(2)
        return (weights.mT @ v.float().where(filled, 0)).squeeze(2).to(q.dtype)


def get_inputs() -> list[torch.Tensor]:
    cache = [torch.randn(batch, heads, capacity, head_size, dtype=torch.bfloat16) for _ in range(2)]
    return [
        torch.randn(batch, heads, head_size, dtype=torch.bfloat16),
        *cache,
        torch.randint(1, capacity + 1, (batch,)),
    ]


def get_init_inputs() -> list[int]:
    return []
