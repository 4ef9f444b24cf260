"""The scans of scans.py, for bf16 and a decay that is scalar or absent.

Here QS, ES and KS are q or k with one factor to a step. The factors go onto the other operand of each product, so q
and k multiply as they are, and no decayed copy of them is stored.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.decay import scalar_decay_to_edges
from kernel_contract.gdn_ref.edges import measure_rows
from kernel_contract.gdn_ref.scans import (
    STRIP,
    dot_in_parts,
    dot_inverse,
    find_sequence,
    load_note,
    load_state,
    load_tile,
    store_state,
    summary_start,
    transposed,
)
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_BETA,
    NOTE_ES_FACTOR,
    NOTE_FADE,
    NOTE_K_FACTOR,
    NOTE_KS_FACTOR,
    NOTE_Q_FACTOR,
    NOTE_QS_FACTOR,
    NOTE_SINCE_START,
    NOTE_T_UNIT,
    NOTE_UNTIL_END,
    dot,
    find_chunk,
    load_input,
    load_steps,
    notes_of,
    of_keys,
    store_input,
    work_tile,
)


@triton.jit(do_not_specialize=["length", "heads"])
def factor_kernel(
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
):
    slot, steps = tl.program_id(0), tl.arange(0, CHUNK)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    shared = of_keys(chunk, GROUP)
    q_factor, k_factor, since_start, until_end, fade = 1.0, 1.0, 1.0, 1.0, 1.0
    if NORMALISE:
        q_factor = tl.reshape(measure_rows(Q, notes + NOTE_Q_FACTOR, shared, KD, KP, True)[0], (CHUNK,))
        k_factor = tl.reshape(measure_rows(K, notes + NOTE_K_FACTOR, shared, KD, KP, True)[0], (CHUNK,))
    if GD:
        since_start, until_end, fade = scalar_decay_to_edges(G, chunk)
        tl.store(notes + NOTE_SINCE_START + steps, since_start)
        tl.store(notes + NOTE_UNTIL_END + steps, until_end)
    tl.store(notes + NOTE_FADE + steps, fade)
    tl.store(notes + NOTE_QS_FACTOR + steps, scale * q_factor * since_start)
    tl.store(notes + NOTE_KS_FACTOR + steps, k_factor * until_end)
    if BD:
        beta = load_steps(B, chunk)
        tl.store(notes + NOTE_BETA + steps, beta)
        tl.store(notes + NOTE_ES_FACTOR + steps, -beta * k_factor * since_start)


@triton.jit
def load_field(NOTES, slot, FIELD: tl.constexpr, DESCRIBED: tl.constexpr):
    """A wait for the copy engine's stores is also one for pointer prefetches, so a loop must not have both."""
    return NOTES.load([slot, FIELD]).reshape(CHUNK) if DESCRIBED else load_note(NOTES, slot, FIELD, CHUNK)


@triton.jit
def load_tokens(
    X, chunk, place, first, SIZE: tl.constexpr, WIDTH: tl.constexpr, DESCRIBED: tl.constexpr, GROUP: tl.constexpr = 1
):
    """SIZE columns from `first`. A descriptor is of [sequences, heads, steps, WIDTH], and `place` is in those."""
    if DESCRIBED:
        x = X.load([place[0], place[1] // GROUP, place[2], first]).reshape(CHUNK, SIZE)
    else:
        x = load_input(X, of_keys(chunk, GROUP), first + tl.arange(0, SIZE), WIDTH)
    return x


@triton.jit
def store_tokens(X, strip, chunk, place, VD: tl.constexpr, DESCRIBED: tl.constexpr):
    x, first = tl.trans(strip), tl.program_id(1) * STRIP
    if DESCRIBED:
        X.store([place[0], place[1], place[2], first], x.reshape(1, 1, CHUNK, STRIP))
    else:
        store_input(X, x, chunk, first + tl.arange(0, STRIP), VD)


@triton.jit
def store_strip(X, strip, slot, KP: tl.constexpr, VP: tl.constexpr, DESCRIBED: tl.constexpr):
    first = tl.program_id(1) * STRIP
    if DESCRIBED:
        X.store([slot * VP + first, 0], strip)
    else:
        tl.store(work_tile(X, slot, first + tl.arange(0, STRIP), tl.arange(0, KP), VP, KP), strip)


@triton.jit(do_not_specialize=["length", "heads", "span"])
def scalar_scan_kernel(
    SEQUENCES,
    length,
    heads,
    span,
    KD: tl.constexpr,
    VD: tl.constexpr,
    KP: tl.constexpr,
    VP: tl.constexpr,
    SD: tl.constexpr,
    ONWARD: tl.constexpr,
    STAGES: tl.constexpr,
    DESCRIBED: tl.constexpr,
    GROUP: tl.constexpr,
    INITIAL,
    FINAL,
    DFINAL,
    DINITIAL,
    NOTES,
    T,
    STATES,
    P,
    DSTATES,
    K,
    Q,
    V,
    U,
    OUT,
    DOUT,
    DR,
):
    steps, first = tl.arange(0, CHUNK), tl.program_id(1) * STRIP
    origin, count, first_slot = find_sequence(tl.program_id(0), SEQUENCES, length, heads, span)
    token, head = (origin // heads).to(tl.int32), tl.program_id(0) % heads
    sequence, first_step = token // tl.maximum(length, 1), token % tl.maximum(length, 1)
    chunks, identity = tl.cdiv(count, CHUNK), (steps[:, None] == steps[None, :]).to(tl.bfloat16)
    exact: tl.constexpr = KP > 128 and DSTATES is not None and T is not None
    if ONWARD and tl.program_id(2) == 0:
        state = summary_start(KP, VP) if STATES is None and OUT is None else load_state(INITIAL, KD, VD, KP, SD)
        for n in tl.range(chunks, num_stages=STAGES):
            slot, chunk = first_slot + n * heads, (origin + (n * heads).to(tl.int64) * CHUNK, heads, count - n * CHUNK)
            place = sequence, head, first_step + n * CHUNK
            before, k = state.to(tl.bfloat16), load_tokens(K, chunk, place, 0, KP, KD, DESCRIBED, GROUP)
            if STATES is not None:
                store_strip(STATES, before, slot, KP, VP, DESCRIBED)
            update = transposed(load_tokens(V, chunk, place, first, STRIP, VD, DESCRIBED), identity)
            if T is not None:
                update *= load_field(NOTES, slot, NOTE_BETA, DESCRIBED)[None, :]
                update += dot(before, tl.trans(k)) * load_field(NOTES, slot, NOTE_ES_FACTOR, DESCRIBED)[None, :]
                t_unit = load_field(NOTES, slot, NOTE_T_UNIT, DESCRIBED)
                update = dot_inverse(update, tl.trans(load_tile(T, slot, CHUNK, DESCRIBED)), t_unit)
            if U is not None:
                store_tokens(U, update.to(tl.bfloat16), chunk, place, VD, DESCRIBED)
            if OUT is not None:
                out = dot(before, tl.trans(load_tokens(Q, chunk, place, 0, KP, KD, DESCRIBED, GROUP)))
                out *= load_field(NOTES, slot, NOTE_QS_FACTOR, DESCRIBED)[None, :]
                out = dot(update.to(tl.bfloat16), tl.trans(load_tile(P, slot, CHUNK, DESCRIBED)), out)
                store_tokens(OUT, out.to(tl.bfloat16), chunk, place, VD, DESCRIBED)
            update *= load_field(NOTES, slot, NOTE_KS_FACTOR, DESCRIBED)[None, :]
            state = dot_in_parts(update, k, state * load_field(NOTES, slot, NOTE_FADE, DESCRIBED)[:, None], exact)
        store_state(FINAL, state, KD, KP, SD)
    elif DOUT is not None:
        dstate = load_state(DFINAL, KD, VD, KP, SD)
        for done in tl.range(chunks, num_stages=STAGES):
            n = chunks - 1 - done
            slot, chunk = first_slot + n * heads, (origin + (n * heads).to(tl.int64) * CHUNK, heads, count - n * CHUNK)
            place = sequence, head, first_step + n * CHUNK
            after, k = dstate.to(tl.bfloat16), load_tokens(K, chunk, place, 0, KP, KD, DESCRIBED, GROUP)
            if DSTATES is not None:
                store_strip(DSTATES, after, slot, KP, VP, DESCRIBED)
            dout = tl.trans(load_tokens(DOUT, chunk, place, first, STRIP, VD, DESCRIBED))
            dr = dot(after, tl.trans(k)) * load_field(NOTES, slot, NOTE_KS_FACTOR, DESCRIBED)[None, :]
            dr = dot(dout, load_tile(P, slot, CHUNK, DESCRIBED), dr)
            read = dot(dout, identity) * load_field(NOTES, slot, NOTE_QS_FACTOR, DESCRIBED)[None, :]
            if T is not None:
                t_unit = load_field(NOTES, slot, NOTE_T_UNIT, DESCRIBED)
                dr = dot_inverse(dr, load_tile(T, slot, CHUNK, DESCRIBED), t_unit)
            if DR is not None:
                store_tokens(DR, dr.to(tl.bfloat16), chunk, place, VD, DESCRIBED)
            dstate *= load_field(NOTES, slot, NOTE_FADE, DESCRIBED)[:, None]
            dstate = dot_in_parts(read, load_tokens(Q, chunk, place, 0, KP, KD, DESCRIBED, GROUP), dstate, exact)
            if T is not None:
                dstate = dot_in_parts(
                    dr * load_field(NOTES, slot, NOTE_ES_FACTOR, DESCRIBED)[None, :], k, dstate, exact
                )
        store_state(DINITIAL, dstate, KD, KP, SD)
