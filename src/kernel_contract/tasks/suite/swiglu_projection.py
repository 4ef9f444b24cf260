"""Both input projections of a SwiGLU MLP, and their gate."""

import torch

contract = {"family": "gated_mlp", "level": 3, "split": "train", "dtypes": ["float16", "bfloat16"]}
tokens, inputs, outputs = 4096, 1024, 3072


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.silu(x @ gate_weight.T) * (x @ up_weight.T)


def get_inputs() -> list[torch.Tensor]:
    weights = [torch.randn(outputs, inputs, dtype=torch.bfloat16) / inputs**0.5 for _ in range(2)]
    return [torch.randn(tokens, inputs, dtype=torch.bfloat16), *weights]


def get_init_inputs() -> list[int]:
    return []
