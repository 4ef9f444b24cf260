"""The gradients that belong to a key channel. A program takes BK of one slot's channels.

    dQS = do S^T        dES = dR S^T         dKS = U dS^T        and dP and dA, through the pairs of steps

g[j] gets the terms whose span of decay includes j. They flow in where a span ends and out where it starts, and are
summed from the right. Both ends use the same rounded operands, so they cancel to fp32 precision.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.decay import (
    TOP_LEVEL,
    decay_to_edges,
    load_decay,
    load_room,
    pairs_within,
    split_at,
)
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_DIAGONAL,
    NOTE_FADE,
    NOTE_K_FACTOR,
    NOTE_Q_FACTOR,
    NOTE_SINCE_START,
    NOTE_UNTIL_END,
    dot,
    find_chunk,
    load_input,
    load_unit,
    notes_of,
    of_keys,
    pair_tile,
    store_input,
    work_tile,
)


@triton.jit
def load_pairs(DP, DA, slot, pairs):
    """Masking also makes these register operands, so their width need not be BK. See configs.py."""
    dp = tl.where(pairs, tl.load(pair_tile(DP, slot)), 0.0)
    return dp, dp if DA is None else tl.where(pairs, tl.load(pair_tile(DA, slot)), 0.0)


@triton.jit
def through_pairs(totals, q, k, e, dp, da, later, earlier, ERASES: tl.constexpr):
    """Add one level's pairs to the totals."""
    dq, dk, de, flow = totals
    keys, queries = (k * earlier).to(dp.dtype), (q * later).to(dp.dtype)
    onward, back = dot(dp, keys), dot(tl.trans(dp), queries)
    dq += onward * later
    flow += onward * queries.to(tl.float32)
    if ERASES:
        erasers = (e * later).to(dp.dtype)
        onward, back = dot(da, keys), dot(tl.trans(da), erasers, back)
        de += onward * later
        flow += onward * erasers.to(tl.float32)
    return dq, dk + back * earlier, de, flow - back * keys.to(tl.float32)


@triton.jit
def state_products(STATES, DSTATES, slot, columns, VP: tl.constexpr, KP: tl.constexpr):
    """S dS, with its rows still to be summed."""
    ROWS: tl.constexpr = VP if VP <= 128 else 64
    total = tl.zeros((ROWS, columns.shape[0]), tl.float32)
    for start in tl.static_range(0, VP, ROWS):
        state = tl.load(work_tile(STATES, slot, start + tl.arange(0, ROWS), columns, VP, KP)).to(tl.float32)
        state *= tl.load(work_tile(DSTATES, slot, start + tl.arange(0, ROWS), columns, VP, KP)).to(tl.float32)
        total = total + state if start else state
    return total


@triton.jit
def sum_from_right(x, dtype: tl.constexpr):
    if dtype == tl.float32:
        total = tl.cumsum(x, 0, reverse=True)
    else:  # Three bf16 parts hold all of an fp32 number, and tensor cores sum them far sooner.
        ones = (tl.arange(0, CHUNK)[None, :] >= tl.arange(0, CHUNK)[:, None]).to(dtype)
        high = x.to(dtype)
        rest = x - high.to(tl.float32)
        middle = rest.to(dtype)
        total = dot(ones, high, dot(ones, middle, dot(ones, (rest - middle.to(tl.float32)).to(dtype))))
    return total


@triton.jit(do_not_specialize=["length", "heads"])
def key_gradient_kernel(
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
    """For a scalar gate, DG gets the flow and DB the gradient, each as [programs, CHUNK] partial sums."""
    program, steps = tl.program_id(0), tl.arange(0, CHUNK)
    slot, columns = program // (KP // BK), program % (KP // BK) * BK + tl.arange(0, BK)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    shared = of_keys(chunk, GROUP)
    dtype: tl.constexpr = DP.dtype.element_ty
    # Loads come first, so that they wait for memory together.
    diagonal, fade = tl.load(notes + NOTE_DIAGONAL + steps)[:, None], tl.load(notes + NOTE_FADE + columns)
    # Not from the loop's tiles: Triton 3.6 overwrites a prefetched operand too soon if it has another use.
    dfade = state_products(STATES, DSTATES, slot, columns, VP, KP)
    if GD > 1:
        room = load_room(notes, dtype)
        _, parts = load_decay(G, chunk, columns, GD, dtype)
    else:
        dp, da = load_pairs(DP, DA, slot, steps[None, :] < steps[:, None])
        since_start = tl.load(notes + NOTE_SINCE_START + steps)[:, None] if GD else 1.0
        until_end = tl.load(notes + NOTE_UNTIL_END + steps)[:, None] if GD else 1.0
    q = load_unit(Q, notes + NOTE_Q_FACTOR, shared, columns, KD, NORMALISE) * scale
    k = load_unit(K, notes + NOTE_K_FACTOR, shared, columns, KD, NORMALISE)
    b = load_input(B, chunk, columns, BD).to(tl.float32) if BD else 0.0
    e, of_fade = k * b, tl.sum(dfade, 0) * fade

    dq = tl.zeros((CHUNK, BK), tl.float32)
    de = tl.zeros((CHUNK, BK), tl.float32)
    dk = tl.zeros((CHUNK, BK), tl.float32)
    for start in range(0, VD, BK):
        values = start + tl.arange(0, BK)
        state = tl.load(work_tile(STATES, slot, values, columns, VP, KP))
        dstate = tl.load(work_tile(DSTATES, slot, values, columns, VP, KP))
        dq = dot(load_input(DOUT, chunk, values, VD).to(dtype), state, dq)
        dk = dot(load_input(U, chunk, values, VD).to(dtype), dstate, dk)
        if BD:
            de = dot(load_input(DR, chunk, values, VD), state, de)
    if GD > 1:
        since_start, until_end = decay_to_edges(parts)
    dq, de, dk = dq * since_start, -de * since_start, dk * until_end
    last = chunk[2] - 1
    to_end = tl.where(steps[:, None] < last, k * dk, 0.0)  # The last step's span is empty.
    # For Blackwell, Triton 3.6 crashes on the last sum in 1-D.
    at_end = of_fade + tl.sum(to_end, 0) if GD > 1 else tl.sum(of_fade, 0) + tl.sum(tl.sum(to_end, 1)[None, :], 1)
    flow = q * dq - to_end
    if BD:
        flow += e * de

    totals = dq + diagonal * k, dk + diagonal * q, de, flow
    if GD > 1:
        level = tl.full((), TOP_LEVEL, tl.int32)
        while level >= 0:
            dp, da = load_pairs(DP, DA, slot, pairs_within(level))
            later, earlier, level = split_at(level, parts, room)
            totals = through_pairs(totals, q, k, e, dp, da, later, earlier, BD > 0)
    else:
        totals = through_pairs(totals, q, k, e, dp, da, 1.0, 1.0, BD > 0)
    dq, dk, de, flow = totals

    partial = program.to(tl.int64) * CHUNK + steps
    if BD:
        dk += de * b
        if BD == 1:
            tl.store(DB + partial, tl.sum(de * k, 1))
        else:
            store_input(DB, de * k, chunk, columns, KD)
    store_input(DQ, dq * scale, chunk, columns, KD)
    store_input(DK, dk, chunk, columns, KD)
    if GD > 1:
        store_input(DG, sum_from_right(flow, dtype) + at_end[None, :], chunk, columns, KD)
    elif GD:
        tl.store(DG + partial, tl.sum(flow, 1) + tl.where(steps == last, at_end, 0.0))
