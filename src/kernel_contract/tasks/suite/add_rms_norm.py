"""Add to the residual stream and normalise it. Returns both."""

import torch

contract = {"family": "norm", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, hidden = 4096, 4096


class Model(torch.nn.Module):
    def forward(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        stream = x.float() + residual.float()
        normal = stream * torch.rsqrt(stream.square().mean(-1, keepdim=True) + 1e-6)
        return (normal * weight.float()).to(x.dtype), stream.to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [
        *(torch.randn(tokens, hidden, dtype=torch.bfloat16) for _ in range(2)),
        torch.randn(hidden, dtype=torch.bfloat16),
    ]


def get_init_inputs() -> list[int]:
    return []
