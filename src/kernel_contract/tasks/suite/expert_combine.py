"""Gather each token's rows from the experts' output, and add them with the router's weights."""

import torch

contract = {"family": "embedding", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, slots, choices, hidden = 4096, 16384, 4, 2048


class Model(torch.nn.Module):
    def forward(self, outputs: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (outputs[rows].float() * weights.float()[..., None]).sum(1).to(outputs.dtype)


def get_inputs() -> list[torch.Tensor]:
    outputs, weights = (
        torch.randn(slots, hidden, dtype=torch.bfloat16),
        torch.rand(tokens, choices, dtype=torch.bfloat16),
    )
    return [outputs, torch.randint(slots, (tokens, choices)), weights]


def get_init_inputs() -> list[int]:
    return []
