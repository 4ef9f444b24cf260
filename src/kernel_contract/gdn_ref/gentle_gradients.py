"""The gradients of key_gradients.py for a gentle slot: one whose decay needs a single split, at its middle.

With F the decay from the middle to each step, and c and d that of the first and the second half:

    dq = F (c do S^T + dP (k / F))        de = F (dA (k / F) - c dR S^T)
    dk = (d U dS^T + dP^T (q F) + dA^T (e F)) / F

Every tile is held transposed, with a row for each key, so that each result is the left operand of the next product and
never leaves the registers. The gradients are finished one after another, because all three would not fit there.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.decay import is_gentle, load_decay
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_DIAGONAL,
    NOTE_K_FACTOR,
    NOTE_Q_FACTOR,
    dot,
    find_chunk,
    load_input,
    notes_of,
    of_keys,
    pair_tile,
    store_input,
    work_tile,
)

GENTLE_KEYS = tl.constexpr(64)  # In one program.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def inverse(x):
    """A division takes several times as long."""
    return tl.rsqrt(x) * tl.rsqrt(x)


@triton.jit
def to_middle(k, later):
    return (k * inverse(later)).to(tl.bfloat16)


@triton.jit
def by_key(X, chunk, columns, WIDTH: tl.constexpr):
    return tl.trans(load_input(X, chunk, columns, WIDTH))


@triton.jit
def unit_length(x, factors, NORMALISE: tl.constexpr):
    x = x.to(tl.float32)
    return x * tl.load(factors + tl.arange(0, CHUNK))[None, :] if NORMALISE else x


@triton.jit
def through_state(
    state, x, first, STATES, X, slot, chunk, columns, VD: tl.constexpr, VP: tl.constexpr, KP: tl.constexpr
):
    """S x^T. `state` and `x` hold the first block of values, and any others are loaded here."""
    total = dot(tl.trans(state), tl.trans(x))
    for start in tl.static_range(x.shape[1], VP, x.shape[1]):
        more = tl.load(work_tile(STATES, slot, start + first, columns, VP, KP))
        total = dot(tl.trans(more), tl.trans(load_input(X, chunk, start + first, VD)), total)
    return total


@triton.jit
def leading_bits(x):
    """Those that bf16 holds. This is far quicker than to round and convert back."""
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def sum_along_rows(x):
    """From the right. Three bf16 parts hold all of an fp32 number."""
    ones = (tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]).to(tl.bfloat16)
    high = leading_bits(x)
    middle = leading_bits(x - high)
    total = dot((x - high - middle).to(tl.bfloat16), ones)
    return dot(high.to(tl.bfloat16), ones, dot(middle.to(tl.bfloat16), ones, total))


@triton.jit(do_not_specialize=["length", "heads"])
def gentle_gradient_kernel(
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
    VD: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
    DOUT,
    U,
    DR,
    STATES,
    DSTATES,
    DP,
    DA,
    DQ,
    DK,
    DG,
    DB,
):
    """A scalar gate's DB has a row of partial sums for each BK channels."""
    program, steps, values = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, BV)
    slot, columns = program // (KP // GENTLE_KEYS), program % (KP // GENTLE_KEYS) * GENTLE_KEYS
    columns += tl.arange(0, GENTLE_KEYS)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    shared = of_keys(chunk, GROUP)
    if not is_gentle(notes):
        return
    state = tl.load(work_tile(STATES, slot, values, columns, VP, KP))
    dstate = tl.load(work_tile(DSTATES, slot, values, columns, VP, KP))
    _, parts = load_decay(G, chunk, columns, GD, tl.bfloat16)
    u, dout = load_input(U, chunk, values, VD), load_input(DOUT, chunk, values, VD)
    dfade = tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 0)
    for start in tl.static_range(BV, VP, BV):
        more = tl.load(work_tile(STATES, slot, start + values, columns, VP, KP)).to(tl.float32)
        dfade += tl.sum(more * tl.load(work_tile(DSTATES, slot, start + values, columns, VP, KP)).to(tl.float32), 0)
    dp = tl.load(pair_tile(DP, slot))
    if BD:
        da, dr = tl.load(pair_tile(DA, slot)), load_input(DR, chunk, values, VD)
    first_step = tl.load(G + chunk[0] * GD + columns, mask=(columns < GD) & (chunk[2] > 0), other=0.0).to(tl.float32)
    j, t = steps[:, None], steps[None, :]
    from_middle = (j <= t).to(tl.float16) - (j < CHUNK // 2).to(tl.float16)
    later = tl.exp2(tl.dot(tl.trans(parts[0]), from_middle, tl.dot(tl.trans(parts[1]), from_middle)) * LOG2_E)
    first_half = tl.exp(first_step) / tl.sum(tl.where(t == 0, later, 0.0), 1)
    second_half = tl.sum(tl.where(t == CHUNK - 1, later, 0.0), 1)
    flow, back, dk = tl.zeros_like(later), tl.zeros_like(later), tl.zeros_like(later)

    # Both branches are always taken. Without them the compiler puts the flow off, and spills all that it is made from.
    # Pairs of steps give their flow by the rounded operands, so that it cancels, and the states by the exact ones.
    if heads > 0:
        q, k = by_key(Q, shared, columns, KD), by_key(K, shared, columns, KD)
        exact = unit_length(q, notes + NOTE_Q_FACTOR, NORMALISE) * scale * later
        queries = exact.to(tl.bfloat16)
        dq = through_state(state, dout, values, STATES, DOUT, slot, chunk, columns, VD, VP, KP) * first_half[:, None]
        flow = dq * (exact - queries.to(tl.float32))
        k = unit_length(k, notes + NOTE_K_FACTOR, NORMALISE)
        dq = dot(to_middle(k, later), tl.trans(dp), dq)
        flow += dq * queries.to(tl.float32)
        dq = (dq * later + tl.load(notes + NOTE_DIAGONAL + t) * k) * scale
        store_input(DQ, tl.trans(dq.to(tl.bfloat16)), chunk, columns, KD)
        back = dot(queries, dp)
    if BD and length > 0:
        k, b = by_key(K, shared, columns, KD), by_key(B, chunk, columns, BD).to(tl.float32)
        k = unit_length(k, notes + NOTE_K_FACTOR, NORMALISE)
        exact = k * b * later
        erasers = exact.to(tl.bfloat16)
        de = through_state(state, dr, values, STATES, DR, slot, chunk, columns, VD, VP, KP) * -first_half[:, None]
        flow += de * (exact - erasers.to(tl.float32))
        de = dot(to_middle(k, later), tl.trans(da), de)
        flow += de * erasers.to(tl.float32)
        back = dot(erasers, da, back)
        de *= later
        dk = de * b
        if BD == 1:
            rows = tl.arange(0, GENTLE_KEYS // BK)[:, None]
            at = DB + (program.to(tl.int64) * (GENTLE_KEYS // BK) + rows) * CHUNK + t
            tl.store(at, tl.where(rows == 0, tl.sum(de * k, 0)[None, :], 0.0))
        else:
            store_input(DB, tl.trans((de * k).to(DB.dtype.element_ty)), chunk, columns, KD)

    q, k = by_key(Q, shared, columns, KD), by_key(K, shared, columns, KD)
    k = unit_length(k, notes + NOTE_K_FACTOR, NORMALISE)
    flow -= back * to_middle(k, later).to(tl.float32)
    dk += back * inverse(later)
    to_end = through_state(dstate, u, values, DSTATES, U, slot, chunk, columns, VD, VP, KP)
    to_end *= inverse(later) * second_half[:, None]
    dk += to_end + tl.load(notes + NOTE_DIAGONAL + t) * (unit_length(q, notes + NOTE_Q_FACTOR, NORMALISE) * scale)
    store_input(DK, tl.trans(dk.to(DK.dtype.element_ty)), chunk, columns, KD)
    to_end = tl.where(t < chunk[2] - 1, k * to_end, 0.0)  # The last step's span is empty.
    at_end = dfade * (first_half * second_half) + tl.sum(to_end, 1)
    store_input(DG, tl.trans(sum_along_rows(flow - to_end) + at_end[:, None]), chunk, columns, KD)
