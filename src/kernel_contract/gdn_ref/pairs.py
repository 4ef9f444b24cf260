"""How the steps of one chunk act on each other. With e = b k, G the chunk's running total of g, and
<x, y>[t, s] = sum_d x[t, d] y[s, d] exp(G[t, d] - G[s, d]):

    P = scale <q, k> for s <= t        A = <e, k> for s < t        T = (I + A)^-1        all [CHUNK, CHUNK]

Where keys are alike, the terms of a row of T nearly cancel, and the roundings of all rows add up. So T is never in
bf16, but in fp16. An fp32 T is stored without its unit diagonal, which the scans add with no rounding.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.decay import (
    TOP_LEVEL,
    load_decay,
    load_room,
    pairs_within,
    scalar_decay_of_pairs,
    split_at,
)
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_K_FACTOR,
    NOTE_Q_FACTOR,
    NOTE_T_UNIT,
    TOP_OF_HALF,
    dot,
    find_chunk,
    fit_to_half,
    load_input,
    load_steps,
    load_unit,
    notes_of,
    of_keys,
    pair_tile,
)


@triton.jit
def dot_rounded(a, b, PRECISION: tl.constexpr):
    """Tensor cores cut an operand short. With the bits that they drop counted twice, that rounds it to the nearest."""
    if PRECISION == "tf32":
        a += a - (a.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        b += b - (b.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return tl.dot(a, b, input_precision=PRECISION)


@triton.jit
def invert(a, PRECISION: tl.constexpr):
    """(I + a)^-1 for a strictly lower triangle, by block substitution. Each level joins neighbouring blocks."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, -a, 0.0))
    for level in range(1, TOP_LEVEL + 1):
        joins = dot_rounded(tl.where((t ^ s) >> level == 1, a, 0.0), inverse, PRECISION)
        inverse -= dot_rounded(inverse, joins, PRECISION)
    return inverse


@triton.jit(do_not_specialize=["length", "heads"])
def pair_kernel(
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
    BK: tl.constexpr,
    P,
    T,
):
    slot, steps = tl.program_id(0), tl.arange(0, CHUNK)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    shared = of_keys(chunk, GROUP)
    dtype: tl.constexpr = P.dtype.element_ty
    # Never rounded to bf16: every later result inherits the error of these products.
    precision: tl.constexpr = "tf32x3" if dtype == tl.float32 else "tf32"
    t, s = steps[:, None], steps[None, :]
    p = tl.zeros((CHUNK, CHUNK), tl.float32)
    a = tl.zeros((CHUNK, CHUNK), tl.float32)
    if GD > 1:
        room, diagonal = load_room(notes, dtype), tl.zeros((CHUNK,), tl.float32)
        for start in range(0, KD, BK):
            columns = start + tl.arange(0, BK)
            q = load_unit(Q, notes + NOTE_Q_FACTOR, shared, columns, KD, NORMALISE) * scale
            k = load_unit(K, notes + NOTE_K_FACTOR, shared, columns, KD, NORMALISE)
            if BD:
                e = k * load_input(B, chunk, columns, BD).to(tl.float32)
            _, parts = load_decay(G, chunk, columns, GD, tl.float32)
            diagonal += tl.sum(q * k, 1)
            level = tl.full((), TOP_LEVEL, tl.int32)
            while level >= 0:
                pairs = pairs_within(level)
                later, earlier, level = split_at(level, parts, room)
                keys = tl.trans(k * earlier)
                p += tl.where(pairs, tl.dot(q * later, keys, input_precision=precision), 0.0)
                if BD:
                    a += tl.where(pairs, tl.dot(e * later, keys, input_precision=precision), 0.0)
        p = tl.where(t == s, diagonal[:, None], p)
    else:  # The decay factors out, so the inputs multiply as they are.
        for start in range(0, KD, BK):
            columns = start + tl.arange(0, BK)
            k = load_input(K, shared, columns, KD).to(dtype)
            p = dot(load_input(Q, shared, columns, KD).to(dtype), tl.trans(k), p)
            if BD:
                a = dot(k, tl.trans(k), a)
        if NORMALISE:
            q_factor, k_factor = tl.load(notes + NOTE_Q_FACTOR + steps), tl.load(notes + NOTE_K_FACTOR + steps)
            p, a = p * q_factor[:, None] * k_factor[None, :], a * k_factor[:, None] * k_factor[None, :]
        decay = scalar_decay_of_pairs(G, chunk) if GD else 1.0
        p = p * scale * decay
        if BD:
            a = a * load_steps(B, chunk)[:, None] * decay
    tl.store(pair_tile(P, slot), tl.where(s <= t, p, 0.0))
    if BD:
        inverse = invert(tl.where(s < t, a, 0.0), precision)
        if T.dtype.element_ty == tl.float16:
            factor, unit = fit_to_half(tl.sum(tl.abs(inverse)), TOP_OF_HALF)
            tl.store(notes + NOTE_T_UNIT + steps, unit)
            inverse = tl.where(s <= t, inverse * factor, 0.0)
        else:
            inverse = tl.where(s < t, inverse, 0.0)
        tl.store(pair_tile(T, slot), inverse)
