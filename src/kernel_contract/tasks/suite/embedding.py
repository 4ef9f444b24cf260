"""Look tokens up in a table, and scale by the root of its width."""

import torch

contract = {"family": "embedding", "level": 1, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, vocabulary, hidden = 16384, 16000, 2048


class Model(torch.nn.Module):
    def forward(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return (table[ids].float() * table.shape[1] ** 0.5).to(table.dtype)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(vocabulary, hidden, dtype=torch.bfloat16), torch.randint(vocabulary, (tokens,))]


def get_init_inputs() -> list[int]:
    return []
