"""The sizes of one call, and the tiles that its kernels use."""

from typing import NamedTuple

import torch

from kernel_contract.gdn_ref.tiles import CHUNK

STEPS: int = CHUNK.value
# Parts take three times the scanning and two more launches, so they pay only if most of the GPU would be idle.
_SCANS_TO_FILL_A_GPU, _FEWEST_PARTS, _MOST_PARTS, _FEWEST_CHUNKS_IN_A_PART = 128, 4, 16, 16


class Geometry(NamedTuple):
    length: int
    heads: int  # Of the values.
    group: int  # How many of those share a head of q and k.
    sequences: int
    chunks: int
    key_size: int
    value_size: int
    parts: int  # Of each sequence, which are scanned side by side.
    # If packed: (first token, tokens) of each chunk, and (first token, tokens, first chunk) of each sequence.
    chunk_table: torch.Tensor | None = None
    sequence_table: torch.Tensor | None = None

    @property
    def slots(self) -> int:
        return self.chunks * self.heads

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.sequences, self.heads, self.key_size, self.value_size

    @property
    def summary_shape(self) -> tuple[int, ...]:
        """Each part's [L | M], and then its first state in rows as wide. See parts.py."""
        return 2, self.sequences, self.parts, self.heads, self.key_size, self.padded_values + self.padded_keys

    @property
    def padded_keys(self) -> int:
        return 64 if self.key_size <= 64 else 128 if self.key_size <= 128 else 256

    @property
    def padded_values(self) -> int:
        return -(-self.value_size // 64) * 64


def _count_parts(chunks: int, scans: int) -> int:
    """None is empty."""
    parts = min(_SCANS_TO_FILL_A_GPU // max(scans, 1), _MOST_PARTS, chunks // _FEWEST_CHUNKS_IN_A_PART)
    return -(-chunks // -(-chunks // parts)) if parts >= _FEWEST_PARTS else 1


def measure(q: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor | None) -> Geometry:
    """Without the tables. The host never reads the borders, so packed sequences get the most chunks that any need."""
    (batch, length, key_heads, key_size), (heads, value_size) = q.shape, v.shape[2:]
    parts = 1
    if cu_seqlens is None:
        each = (length + STEPS - 1) // STEPS
        sequences, chunks = batch, batch * each
        if key_size <= 128:  # Otherwise M does not fit on the chip.
            parts = _count_parts(each, batch * heads * ((value_size + 63) // 64))
    else:
        sequences = cu_seqlens.shape[0] - 1
        chunks = (length + sequences * (STEPS - 1)) // STEPS
    return Geometry(length, heads, heads // max(key_heads, 1), sequences, chunks, key_size, value_size, parts)
