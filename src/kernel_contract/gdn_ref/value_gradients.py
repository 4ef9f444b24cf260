"""The gradients that sum over values or belong to one. Slots are independent, so nothing is added atomically.

dv = dR w        dw = dR v        dP = do U^T        dA = -T^T dT T^T = -dR U^T, the gradient through the inverse
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.decay import room_taken, scalar_decay_of_pairs
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_DIAGONAL,
    NOTE_ROOM,
    dot,
    find_chunk,
    load_input,
    notes_of,
    pair_tile,
    store_input,
)


@triton.jit(do_not_specialize=["length", "heads"])
def value_gradient_kernel(
    V,
    W,
    G,
    DOUT,
    U,
    DR,
    NOTES,
    CHUNKS,
    length,
    heads,
    VD: tl.constexpr,
    WD: tl.constexpr,
    GD: tl.constexpr,
    BV: tl.constexpr,
    DV,
    DW,
    DP,
    DA,
):
    """DP and DA get the strict lower triangles, times a scalar decay. A scalar gate's DW is [slots, CHUNK]."""
    slot, steps = tl.program_id(0), tl.arange(0, CHUNK)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    dtype: tl.constexpr = DP.dtype.element_ty
    dp = tl.zeros((CHUNK, CHUNK), tl.float32)
    da = tl.zeros((CHUNK, CHUNK), tl.float32)
    dbeta = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VD, BV):
        columns = start + tl.arange(0, BV)
        u, dout = load_input(U, chunk, columns, VD).to(dtype), load_input(DOUT, chunk, columns, VD).to(dtype)
        if WD:
            dr, v = load_input(DR, chunk, columns, VD), load_input(V, chunk, columns, VD).to(tl.float32)
            dv = dr.to(tl.float32) * load_input(W, chunk, columns, WD).to(tl.float32)
            store_input(DV, dv, chunk, columns, VD)
            if WD == 1:
                dbeta += tl.sum(dr.to(tl.float32) * v, 1)
            else:
                store_input(DW, dr.to(tl.float32) * v, chunk, columns, VD)
            da = dot(dr, tl.trans(u), da)
        dp = dot(dout, tl.trans(u), dp)
    if WD == 1:
        tl.store(DW + slot.to(tl.int64) * CHUNK + steps, dbeta)
    t, s = steps[:, None], steps[None, :]
    tl.store(notes + NOTE_DIAGONAL + steps, tl.sum(tl.where(t == s, dp, 0.0), 1))
    if GD == 1:
        decay = scalar_decay_of_pairs(G, chunk)
        dp, da = dp * decay, da * decay
    dp, da = tl.where(s < t, dp, 0.0), tl.where(s < t, -da, 0.0)
    tl.store(pair_tile(DP, slot), dp)
    if WD:
        tl.store(pair_tile(DA, slot), da)
    if GD > 1:
        taken = tl.maximum(room_taken(tl.max(tl.abs(dp))), room_taken(tl.max(tl.abs(da))))
        tl.store(notes + NOTE_ROOM + steps, tl.load(notes + NOTE_ROOM + steps) - taken)
