"""The mean of each sequence over its real tokens. The rest is padding, and may hold anything."""

import torch

contract = {"family": "reduction", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
batch, length, hidden = 64, 512, 1024


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        real = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        return (x.float().where(real[..., None], 0).sum(1) / lengths[:, None]).to(x.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(batch, length, hidden, dtype=torch.bfloat16), torch.randint(1, length + 1, (batch,))]


def get_init_inputs() -> list[int]:
    return []
