"""Decay the queries and keys to their chunk's edges, for the scans. With e = b k and G the chunk's running total of g:

    QS = scale q exp(G)        ES = -e exp(G)       KS = k exp(G[-1] - G)        all [CHUNK, KP]

A state that erases carries every rounding of KS along, so there KS is fp16, in units of its largest key.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.decay import FULL_ROOM, decay_to_edges, load_decay, room_taken, scalar_decay_to_edges
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_BETA,
    NOTE_FADE,
    NOTE_K_FACTOR,
    NOTE_KS_UNIT,
    NOTE_Q_FACTOR,
    NOTE_ROOM,
    NOTE_SINCE_START,
    NOTE_UNTIL_END,
    find_chunk,
    fit_to_half,
    load_input,
    load_steps,
    notes_of,
    of_keys,
    work_tile,
)


@triton.jit
def measure_rows(X, factors, chunk, KD: tl.constexpr, KP: tl.constexpr, NORMALISE: tl.constexpr):
    """Each row's factor, and the largest magnitude that results."""
    x, factor = load_input(X, chunk, tl.arange(0, KP), KD).to(tl.float32), 1.0
    if NORMALISE:
        inverse_norms = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)
        tl.store(factors + tl.arange(0, CHUNK), inverse_norms)
        factor = inverse_norms[:, None]
    return factor, tl.max(tl.abs(x * factor))


@triton.jit(do_not_specialize=["length", "heads"])
def edge_kernel(
    Q,
    K,
    G,
    B,
    NOTES,
    CHUNKS,
    length,
    heads,
    scale,
    KD: tl.constexpr,
    GD: tl.constexpr,
    BD: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUP: tl.constexpr,
    KP: tl.constexpr,
    BK: tl.constexpr,
    QS,
    ES,
    KS,
):
    slot, steps = tl.program_id(0), tl.arange(0, CHUNK)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    shared = of_keys(chunk, GROUP)
    q_factor, q_largest = measure_rows(Q, notes + NOTE_Q_FACTOR, shared, KD, KP, NORMALISE)
    k_factor, k_largest = measure_rows(K, notes + NOTE_K_FACTOR, shared, KD, KP, NORMALISE)
    to_half, unit = fit_to_half(k_largest, 8)
    tl.store(notes + NOTE_KS_UNIT + steps, unit)
    if BD == 1:
        tl.store(notes + NOTE_BETA + steps, load_steps(B, chunk))
    tl.store(notes + NOTE_ROOM + steps, -tl.maximum(room_taken(q_largest * scale), room_taken(k_largest)) + FULL_ROOM)
    if GD == 1:
        since_start, until_end, fade = scalar_decay_to_edges(G, chunk)
        tl.store(notes + NOTE_SINCE_START + steps, since_start)
        tl.store(notes + NOTE_UNTIL_END + steps, until_end)
        since_start, until_end = since_start[:, None], until_end[:, None]
    elif GD == 0:
        since_start, until_end, fade = 1.0, 1.0, 1.0
    for start in range(0, KP, BK):
        keys = start + tl.arange(0, BK)
        q, k = load_input(Q, shared, keys, KD), load_input(K, shared, keys, KD)
        if BD:
            b = load_input(B, chunk, keys, BD)
        if GD > 1:
            g, parts = load_decay(G, chunk, keys, GD, QS.dtype.element_ty)
            since_start, until_end = decay_to_edges(parts)
            fade = tl.exp(tl.sum(g, 0))
        q, k = q.to(tl.float32) * q_factor * scale, k.to(tl.float32) * k_factor
        tl.store(notes + NOTE_FADE + keys, fade)
        tl.store(work_tile(QS, slot, steps, keys, CHUNK, KP), q * since_start)
        if BD:
            tl.store(work_tile(ES, slot, steps, keys, CHUNK, KP), -k * b.to(tl.float32) * since_start)
        if KS.dtype.element_ty == tl.float16:
            k *= to_half
        tl.store(work_tile(KS, slot, steps, keys, CHUNK, KP), k * until_end)
