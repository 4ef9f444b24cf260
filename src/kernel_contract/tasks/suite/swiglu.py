"""The gate of a SwiGLU MLP."""

import torch

contract = {
    "family": "gated_mlp",
    "level": 1,
    "split": "train",
    "dtypes": ["float32", "float16", "bfloat16"],
    "backward": True,
}
tokens, hidden = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return (torch.nn.functional.silu(gate.float()) * up.float()).to(up.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, hidden, dtype=torch.bfloat16), torch.randn(tokens, hidden, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
