"""Lay each sequence's pages of a key cache end to end. A page number of -1 gives zeros."""

import torch

contract = {"family": "embedding", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
batch, pages, capacity, page_size, hidden = 32, 64, 2048, 16, 1024


class Model(torch.nn.Module):
    def forward(self, cache: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        gathered = cache[table.clamp(min=0)].where(table[..., None, None] >= 0, 0)
        return gathered.flatten(1, 2)


def get_inputs() -> list[torch.Tensor]:
    table = torch.randint(capacity, (batch, pages)).masked_fill(torch.randint(8, (batch, pages)) == 0, -1)
    return [torch.randn(capacity, page_size, hidden, dtype=torch.bfloat16), table]


def get_init_inputs() -> list[int]:
    return []
