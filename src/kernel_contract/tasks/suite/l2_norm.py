"""Scale each head of a query or key to unit length."""

import torch

contract = {
    "family": "norm",
    "level": 2,
    "split": "train",
    "dtypes": ["float32", "float16", "bfloat16"],
    "backward": True,
}
tokens, heads, head_size = 8192, 32, 128


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6)).to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, heads, head_size, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
