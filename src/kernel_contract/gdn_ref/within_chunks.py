"""The forward work that needs no state, one program for each slot.

With e = b k, G the running total of g in the chunk, and <x, y>[t, s] = sum_d x[t, d] y[s, d] exp(G[t, d] - G[s, d]):

    P = scale <q, k> for s <= t        A = <e, k> for s < t        T = (I + A)^-1        all [CHUNK, CHUNK]
    QS = scale q exp(G)                ES = e exp(G)               KS = k exp(G[-1] - G) all [CHUNK, KP]

T is stored without its unit diagonal. The scans add that part in fp32, which saves each a rounding.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    LEVELS,
    decay_to_edges,
    find_chunk,
    load_decay,
    load_input,
    load_unit,
    split_at,
    token_rows,
    work_tile,
)


@triton.jit
def invert(a, PRECISION: tl.constexpr):
    """(I + a)^-1 for a strictly lower triangle, by block substitution. Each level joins neighbouring blocks."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, -a, 0.0))
    for level in range(1, LEVELS):
        joins = tl.dot(tl.where((t ^ s) >> level == 1, a, 0.0), inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, joins, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["length", "heads"])
def pair_kernel(
    Q,
    K,
    G,
    B,
    Q_NORMS,
    K_NORMS,
    CHUNKS,
    P,
    T,
    length,
    heads,
    scale,
    KD: tl.constexpr,
    GD: tl.constexpr,
    BD: tl.constexpr,
    BK: tl.constexpr,
):
    slot, steps = tl.program_id(0), tl.arange(0, CHUNK)
    first, count = find_chunk(slot, CHUNKS, length, heads)
    rows, live = token_rows(first, count, slot % heads, heads)
    # Never in bf16: every later result inherits the error of these products.
    precision: tl.constexpr = "tf32x3" if P.dtype.element_ty == tl.float32 else "tf32"
    t, s = steps[:, None], steps[None, :]
    p = tl.zeros((CHUNK, CHUNK), tl.float32)
    a = tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in range(0, KD, BK):
        columns = start + tl.arange(0, BK)
        q = load_unit(Q, Q_NORMS, rows, live, columns, KD) * scale
        k = load_unit(K, K_NORMS, rows, live, columns, KD)
        if BD:
            e = k * load_input(B, rows, live, columns, BD).to(tl.float32)
        _, high, low = load_decay(G, rows, live, columns, GD)
        p += tl.where(t == s, tl.sum(q * k, 1)[:, None], 0.0)
        for level in range(LEVELS):
            _after, factor, pairs = split_at(level, high, low)
            earlier = tl.trans(k * factor)
            p += tl.where(pairs & (s < t), tl.dot(q * factor, earlier, input_precision=precision), 0.0)
            if BD:
                a += tl.where(pairs & (s < t), tl.dot(e * factor, earlier, input_precision=precision), 0.0)
    at = work_tile(slot, steps, steps, CHUNK, CHUNK)
    tl.store(P + at, p)
    if BD:
        tl.store(T + at, tl.where(s < t, invert(a, precision), 0.0))


@triton.jit(do_not_specialize=["length", "heads"])
def decay_kernel(
    Q,
    K,
    G,
    B,
    Q_NORMS,
    K_NORMS,
    CHUNKS,
    QS,
    ES,
    KS,
    FADE,
    length,
    heads,
    scale,
    KD: tl.constexpr,
    GD: tl.constexpr,
    BD: tl.constexpr,
    BK: tl.constexpr,
    KP: tl.constexpr,
):
    """FADE, of [KP], is the decay over the whole chunk."""
    slot, columns = tl.program_id(0), tl.program_id(1) * BK + tl.arange(0, BK)
    first, count = find_chunk(slot, CHUNKS, length, heads)
    rows, live = token_rows(first, count, slot % heads, heads)
    g, high, low = load_decay(G, rows, live, columns, GD)
    since_start, until_end = decay_to_edges(high, low)
    k = load_unit(K, K_NORMS, rows, live, columns, KD)
    at = work_tile(slot, tl.arange(0, CHUNK), columns, CHUNK, KP)
    tl.store(QS + at, load_unit(Q, Q_NORMS, rows, live, columns, KD) * scale * since_start)
    tl.store(KS + at, k * until_end)
    if BD:
        tl.store(ES + at, k * load_input(B, rows, live, columns, BD).to(tl.float32) * since_start)
    tl.store(FADE + slot.to(tl.int64) * KP + columns, tl.exp(tl.sum(g, 0)))
