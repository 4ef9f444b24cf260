"""Causal attention over the latest `window` tokens, the present one included."""

import torch

contract = {
    "family": "attention",
    "level": 4,
    "split": "train",
    "dtypes": ["float16", "bfloat16"],
    "fixed": ["head_size"],
    "spread": 2,
}
batch, heads, length, head_size, window = 4, 8, 1024, 64, 48


class Model(torch.nn.Module):
    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        steps = torch.arange(q.shape[-2], device=q.device)
        age = steps[:, None] - steps
        return scores.masked_fill((age < 0) | (age >= self.window), -torch.inf).softmax(-1).to(v.dtype) @ v


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, heads, length, head_size, dtype=torch.bfloat16) for _ in range(3)]


def get_init_inputs() -> list[int]:
    return [window]
