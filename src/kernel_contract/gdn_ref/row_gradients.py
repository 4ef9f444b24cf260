"""The last steps, which need all of a token's channels: scalar gates, and the normalisation of queries and keys.

For y = r x with r = (sum x^2 + 1e-6)^-1/2, the gradient is dx = r (dy - y sum(y dy)).
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_K_FACTOR,
    NOTE_Q_FACTOR,
    find_chunk,
    load_input,
    load_unit,
    notes_of,
    store_input,
    store_steps,
    work_tile,
)


@triton.jit
def through_unit_length(X, DY, DX, factors, chunk, KD: tl.constexpr, KP: tl.constexpr):
    keys = tl.arange(0, KP)
    y, dy = load_unit(X, factors, chunk, keys, KD, True), load_input(DY, chunk, keys, KD).to(tl.float32)
    dx = (dy - y * tl.sum(y * dy, 1)[:, None]) * tl.load(factors + tl.arange(0, CHUNK))[:, None]
    store_input(DX, dx, chunk, keys, KD)


@triton.jit
def sum_parts(X, slot, PARTS: tl.constexpr):
    return tl.sum(tl.load(work_tile(X, slot, tl.arange(0, PARTS), tl.arange(0, CHUNK), PARTS, CHUNK)), 0)


@triton.jit(do_not_specialize=["length", "heads"])
def row_gradient_kernel(
    Q,
    K,
    NOTES,
    CHUNKS,
    length,
    heads,
    KD: tl.constexpr,
    KP: tl.constexpr,
    PARTS: tl.constexpr,
    NORMALISE: tl.constexpr,
    DQ,
    OF_UNIT_KEYS,
    DK,
    FLOWS,
    OF_ERASING,
    OF_WRITING,
    DG,
    DBETA,
):
    slot = tl.program_id(0)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    if FLOWS is not None:
        store_steps(DG, tl.cumsum(sum_parts(FLOWS, slot, PARTS), 0, reverse=True), chunk)
    if OF_ERASING is not None:
        store_steps(DBETA, sum_parts(OF_ERASING, slot, PARTS) + sum_parts(OF_WRITING, slot, 1), chunk)
    if NORMALISE:
        through_unit_length(Q, DQ, DQ, notes + NOTE_Q_FACTOR, chunk, KD, KP)
        through_unit_length(K, OF_UNIT_KEYS, DK, notes + NOTE_K_FACTOR, chunk, KD, KP)
