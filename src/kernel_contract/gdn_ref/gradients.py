"""The inputs' gradients, from both scans' results. Slots are independent, so nothing is added atomically.

    dP = do U^T        dA = -T^T dT T^T = -dR U^T, which is the gradient through the triangular inverse
    dQS = do S^T       dES = -dR S^T        dKS = U dS^T

g[j] gets the terms whose span of decay includes j. They are added where a span ends and taken away where it starts,
and then summed from the right. Both ends use the same rounded operands, so they cancel to fp32 precision.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    LEVELS,
    decay_to_edges,
    dot,
    find_chunk,
    load_decay,
    load_input,
    load_unit,
    split_at,
    store_input,
    token_rows,
    work_tile,
)


@triton.jit
def store_gate_gradient(DX, values, rows, live, columns, WIDTH: tl.constexpr):
    """A scalar gate's gradient is one partial sum from each program, as [programs, tokens, heads]."""
    if WIDTH == 1:
        tl.store(DX + rows, tl.sum(values, 1)[:, None], mask=live)
    else:
        store_input(DX, values, rows, live, columns, WIDTH)


@triton.jit(do_not_specialize=["length", "heads"])
def value_gradient_kernel(
    V,
    W,
    DOUT,
    U,
    DR,
    CHUNKS,
    DV,
    DW,
    DP,
    DA,
    DIAGONAL,
    length,
    heads,
    VD: tl.constexpr,
    WD: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
):
    """DP and DA are stored with their lower triangle mirrored, so that one product serves both steps of a pair."""
    slot, steps = tl.program_id(0), tl.arange(0, CHUNK)
    first, count = find_chunk(slot, CHUNKS, length, heads)
    rows, live = token_rows(first, count, slot % heads, heads)
    dtype: tl.constexpr = U.dtype.element_ty
    dp = tl.zeros((CHUNK, CHUNK), tl.float32)
    da = tl.zeros((CHUNK, CHUNK), tl.float32)
    dbeta = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VD, BV):
        columns = start + tl.arange(0, BV)
        at = work_tile(slot, steps, columns, CHUNK, VP)
        u, dr = tl.trans(tl.load(U + at)), tl.load(DR + at)
        dp += dot(load_input(DOUT, rows, live, columns, VD).to(dtype), u)
        dv = dr.to(tl.float32)
        if WD:
            da -= dot(dr, u)
            dw = dv * load_input(V, rows, live, columns, VD).to(tl.float32)
            dv *= load_input(W, rows, live, columns, WD).to(tl.float32)
            if WD == 1:
                dbeta += tl.sum(dw, 1)
            else:
                store_input(DW, dw, rows, live, columns, VD)
        store_input(DV, dv, rows, live, columns, VD)
    if WD == 1:
        tl.store(DW + rows, dbeta[:, None], mask=live)
    t, s = steps[:, None], steps[None, :]
    tl.store(DIAGONAL + slot.to(tl.int64) * CHUNK + steps, tl.sum(tl.where(t == s, dp, 0.0), 1))
    at = work_tile(slot, steps, steps, CHUNK, CHUNK)
    lower = tl.where(s < t, dp, 0.0).to(dtype)
    tl.store(DP + at, tl.where(s < t, lower, tl.trans(lower)))
    if WD:
        lower = tl.where(s < t, da, 0.0).to(dtype)
        tl.store(DA + at, tl.where(s < t, lower, tl.trans(lower)))


@triton.jit(do_not_specialize=["length", "heads", "all_rows"])
def key_gradient_kernel(
    Q,
    K,
    G,
    B,
    Q_NORMS,
    K_NORMS,
    CHUNKS,
    DOUT,
    U,
    DR,
    STATES,
    DSTATES,
    DP,
    DA,
    DIAGONAL,
    DQ,
    DK,
    DG,
    DB,
    length,
    heads,
    all_rows,
    scale,
    KD: tl.constexpr,
    GD: tl.constexpr,
    BD: tl.constexpr,
    BK: tl.constexpr,
    KP: tl.constexpr,
    VD: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
):
    slot, steps = tl.program_id(0), tl.arange(0, CHUNK)
    columns = tl.program_id(1) * BK + tl.arange(0, BK)
    first, count = find_chunk(slot, CHUNKS, length, heads)
    rows, live = token_rows(first, count, slot % heads, heads)
    dtype: tl.constexpr = U.dtype.element_ty

    # Through the states.
    dq = tl.zeros((CHUNK, BK), tl.float32)
    de = tl.zeros((CHUNK, BK), tl.float32)
    dk = tl.zeros((CHUNK, BK), tl.float32)
    dfade = tl.zeros((BK,), tl.float32)
    for start in range(0, VD, BV):
        values = start + tl.arange(0, BV)
        by_step, by_key = work_tile(slot, steps, values, CHUNK, VP), work_tile(slot, columns, values, KP, VP)
        state, dstate = tl.load(STATES + by_key), tl.load(DSTATES + by_key)
        dq += dot(load_input(DOUT, rows, live, values, VD).to(dtype), tl.trans(state))
        dk += dot(tl.load(U + by_step), tl.trans(dstate))
        if BD:
            de -= dot(tl.load(DR + by_step), tl.trans(state))
        dfade += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
    g, high, low = load_decay(G, rows, live, columns, GD)
    since_start, until_end = decay_to_edges(high, low)
    dq, de, dk = dq * since_start, de * since_start, dk * until_end
    q = load_unit(Q, Q_NORMS, rows, live, columns, KD) * scale
    k = load_unit(K, K_NORMS, rows, live, columns, KD)
    to_end = tl.where(steps[:, None] < count - 1, k * dk, 0.0)  # The last step's span is empty.
    dg_all = dfade * tl.exp(tl.sum(g, 0)) + tl.sum(to_end, 0)
    flow = q * dq - to_end
    if BD:
        e = k * load_input(B, rows, live, columns, BD).to(tl.float32)
        flow += e * de

    # Through pairs of steps in this chunk.
    diagonal = tl.load(DIAGONAL + slot.to(tl.int64) * CHUNK + steps)[:, None]
    dq, dk = dq + diagonal * k, dk + diagonal * q
    by_pair = work_tile(slot, steps, steps, CHUNK, CHUNK)
    for level in tl.range(LEVELS, num_stages=1):
        after, factor, pairs = split_at(level, high, low)
        x = (tl.where(after, q, k) * factor).to(dtype)
        dx = dot(tl.where(pairs, tl.load(DP + by_pair), 0.0), x)
        term = x.to(tl.float32) * dx
        dq += tl.where(after, dx * factor, 0.0)
        if BD:
            y = (tl.where(after, e, k) * factor).to(dtype)
            dy = dot(tl.where(pairs, tl.load(DA + by_pair), 0.0), y)
            term += y.to(tl.float32) * dy
            de += tl.where(after, dy * factor, 0.0)
            dx += dy
        dk += tl.where(after, 0.0, dx * factor)
        flow += tl.where(after, term, -term)

    part = tl.program_id(1).to(tl.int64) * all_rows
    if BD:
        dk += de * load_input(B, rows, live, columns, BD).to(tl.float32)
        store_gate_gradient(DB + part * (BD == 1), de * k, rows, live, columns, BD)
    if GD:
        dg = tl.cumsum(flow, 0, reverse=True) + dg_all[None, :]
        store_gate_gradient(DG + part * (GD == 1), dg, rows, live, columns, GD)
    store_input(DQ, dq * scale, rows, live, columns, KD)
    store_input(DK, dk, rows, live, columns, KD)
