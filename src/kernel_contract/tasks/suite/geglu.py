"""GeGLU on one packed projection: the gate in the first half of each row, the value in the second."""

import torch

contract = {"family": "gated_mlp", "level": 1, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, hidden = 8192, 2048


class Model(torch.nn.Module):
    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        gate, value = packed.float().chunk(2, dim=-1)
        return (torch.nn.functional.gelu(gate, approximate="tanh") * value).to(packed.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, 2 * hidden, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
