"""The two scans over chunks. A program carries a [KP, BV] strip of one head's state in fp32, through one sequence.

    forward:  U = T (w v - ES S)        o = QS S + P U        S <- FADE S + KS^T U
    reverse:  dR = T^T (P^T do + KS dS)                       dS <- FADE dS + QS^T do - ES^T dR

R is w v - ES S, so dR is also the gradient of w v. Without an erase gate, T = I and ES = 0.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.tiles import CHUNK, dot, load_input, store_input, token_rows, work_tile


@triton.jit
def find_sequence(sequence, SEQUENCES, length):
    """The first token, the number of tokens and the first chunk."""
    if SEQUENCES is not None:
        entry = SEQUENCES + 3 * sequence
        first, count, chunk = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    else:
        first, count, chunk = sequence * length, length, sequence * tl.cdiv(length, CHUNK)
    return first, count, chunk


@triton.jit
def dot_wide(a, x):
    """a x for an x in fp32. An erasing state feeds on its own errors, so in bf16 x goes in as two parts."""
    high = x.to(a.dtype)
    product = dot(a, high)
    if a.dtype == tl.bfloat16:
        product += dot(a, (x - high.to(tl.float32)).to(a.dtype))
    return product


@triton.jit
def state_strip(keys, columns, KD: tl.constexpr, VD: tl.constexpr):
    """This program's part of a [sequences, heads, KD, VD] tensor."""
    return work_tile(tl.program_id(0), keys, columns, KD, VD), (keys[:, None] < KD) & (columns[None, :] < VD)


@triton.jit(do_not_specialize=["length", "heads"])
def forward_scan_kernel(
    V,
    W,
    QS,
    ES,
    KS,
    FADE,
    P,
    T,
    SEQUENCES,
    INITIAL,
    FINAL,
    OUT,
    STATES,
    U,
    length,
    heads,
    KD: tl.constexpr,
    VD: tl.constexpr,
    WD: tl.constexpr,
    KP: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
):
    """Writes OUT. If that is None, it writes what the backward needs instead: U, and the state before each chunk."""
    head, steps, keys = tl.program_id(0) % heads, tl.arange(0, CHUNK), tl.arange(0, KP)
    columns = tl.program_id(1) * BV + tl.arange(0, BV)
    first, count, first_chunk = find_sequence(tl.program_id(0) // heads, SEQUENCES, length)
    dtype: tl.constexpr = P.dtype.element_ty
    strip, inside = state_strip(keys, columns, KD, VD)
    state = tl.zeros((KP, BV), tl.float32)
    if INITIAL is not None:
        state += tl.load(INITIAL + strip, mask=inside, other=0.0).to(tl.float32)
    for n in range(tl.cdiv(count, CHUNK)):
        slot = (first_chunk + n) * heads + head
        rows, live = token_rows(first + n * CHUNK, count - n * CHUNK, head, heads)
        by_key, by_step = work_tile(slot, steps, keys, CHUNK, KP), work_tile(slot, steps, steps, CHUNK, CHUNK)
        before = state.to(dtype)
        u = load_input(V, rows, live, columns, VD).to(dtype)
        if WD:
            written = u.to(tl.float32) * load_input(W, rows, live, columns, WD).to(tl.float32)
            residual = written - dot_wide(tl.load(ES + by_key), state)
            update = residual + dot(tl.load(T + by_step), residual.to(dtype))
            change, u = dot_wide(tl.trans(tl.load(KS + by_key)), update), update.to(dtype)
        else:
            change = dot(tl.trans(tl.load(KS + by_key)), u)
        if OUT is not None:
            out = dot(tl.load(QS + by_key), before) + dot(tl.load(P + by_step), u)
            store_input(OUT, out, rows, live, columns, VD)
        else:
            tl.store(STATES + work_tile(slot, keys, columns, KP, VP), before)
            tl.store(U + work_tile(slot, steps, columns, CHUNK, VP), u)
        fade = tl.load(FADE + slot.to(tl.int64) * KP + keys)
        state = state * fade[:, None] + change
    if FINAL is not None:
        tl.store(FINAL + strip, state, mask=inside)


@triton.jit(do_not_specialize=["length", "heads"])
def reverse_scan_kernel(
    DOUT,
    QS,
    ES,
    KS,
    FADE,
    P,
    T,
    SEQUENCES,
    DFINAL,
    DINITIAL,
    DSTATES,
    DR,
    length,
    heads,
    KD: tl.constexpr,
    VD: tl.constexpr,
    KP: tl.constexpr,
    VP: tl.constexpr,
    BV: tl.constexpr,
):
    """DSTATES gets the gradient of the state after each chunk."""
    head, steps, keys = tl.program_id(0) % heads, tl.arange(0, CHUNK), tl.arange(0, KP)
    columns = tl.program_id(1) * BV + tl.arange(0, BV)
    first, count, first_chunk = find_sequence(tl.program_id(0) // heads, SEQUENCES, length)
    dtype: tl.constexpr = P.dtype.element_ty
    strip, inside = state_strip(keys, columns, KD, VD)
    dstate = tl.zeros((KP, BV), tl.float32)
    if DFINAL is not None:
        dstate += tl.load(DFINAL + strip, mask=inside, other=0.0)
    chunks = tl.cdiv(count, CHUNK)
    for done in range(chunks):
        n = chunks - 1 - done
        slot = (first_chunk + n) * heads + head
        rows, live = token_rows(first + n * CHUNK, count - n * CHUNK, head, heads)
        by_key, by_step = work_tile(slot, steps, keys, CHUNK, KP), work_tile(slot, steps, steps, CHUNK, CHUNK)
        after = dstate.to(dtype)
        tl.store(DSTATES + work_tile(slot, keys, columns, KP, VP), after)
        dout = load_input(DOUT, rows, live, columns, VD).to(dtype)
        dr = dot(tl.trans(tl.load(P + by_step)), dout)
        dr += dot(tl.load(KS + by_key), after) if T is None else dot_wide(tl.load(KS + by_key), dstate)
        fade = tl.load(FADE + slot.to(tl.int64) * KP + keys)
        dstate = dstate * fade[:, None] + dot(tl.trans(tl.load(QS + by_key)), dout)
        if T is not None:
            dr += dot(tl.trans(tl.load(T + by_step)), dr.to(dtype))
            dstate -= dot_wide(tl.trans(tl.load(ES + by_key)), dr)
        tl.store(DR + work_tile(slot, steps, columns, CHUNK, VP), dr)
    if DINITIAL is not None:
        tl.store(DINITIAL + strip, dstate, mask=inside)
