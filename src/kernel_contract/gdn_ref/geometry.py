"""The sizes of one call, and the tiles that its kernels use."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from kernel_contract.gdn_ref.tiles import CHUNK

STEPS: int = CHUNK.value


@dataclass(frozen=True)
class Geometry:
    length: int
    heads: int
    sequences: int
    chunks: int
    key_size: int
    value_size: int
    # If packed: (first token, tokens) of each chunk, and (first token, tokens, first chunk) of each sequence.
    chunk_table: torch.Tensor | None
    sequence_table: torch.Tensor | None

    @property
    def slots(self) -> int:
        return self.chunks * self.heads

    @property
    def padded_keys(self) -> int:
        return 64 if self.key_size <= 64 else 128

    @property
    def padded_values(self) -> int:
        return 64 if self.value_size <= 64 else 128


def measure(q: torch.Tensor, v: torch.Tensor, borders: list[int] | None) -> Geometry:
    batch, length, heads, key_size = q.shape
    if borders is None:
        return Geometry(length, heads, batch, batch * -(-length // STEPS), key_size, v.shape[-1], None, None)
    chunks: list[int] = []
    sequences: list[int] = []
    for first, end in pairwise(borders):
        sequences += first, end - first, len(chunks) // 2
        for start in range(first, end, STEPS):
            chunks += start, min(end - start, STEPS)
    tables = (torch.tensor(table, dtype=torch.int32, device=q.device) for table in (chunks, sequences))
    return Geometry(length, heads, len(borders) - 1, len(chunks) // 2, key_size, v.shape[-1], *tables)
