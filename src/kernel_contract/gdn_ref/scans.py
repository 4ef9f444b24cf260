"""The two scans over chunks, which run side by side in the backward.

    forward:  U = T (w v + ES S)               S <- FADE S + KS^T U               o = QS S + P U
    reverse:  dR = T^T (P^T do + KS dS)        dS <- FADE dS + QS^T do + ES^T dR

R is w v + ES S, so dR is also the gradient of w v. Without an erase gate, T = I, ES = 0, U is v and dR is dv.

A program carries a strip of one head's state in fp32 through one sequence, or one of its parts. It holds the
transpose, [STRIP, KP], so that each result is the left operand of the next product and never leaves the registers.
States are stored so too.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_BETA,
    NOTE_ES_UNIT,
    NOTE_FADE,
    NOTE_KS_UNIT,
    NOTE_T_UNIT,
    TOP_OF_HALF,
    dot,
    fit_to_half,
    load_input,
    notes_of,
    store_input,
    work_tile,
)

STRIP = tl.constexpr(64)


@triton.jit
def dot_keys(x, keys, keys_unit, TARGET: tl.constexpr = 0):
    """x times a tile of KS. To meet an fp16 tile, each row of x is brought into fp16's range."""
    if keys.dtype == tl.float16:
        factor, unit = fit_to_half(tl.max(tl.abs(x), 1), TARGET)
        product = dot((x * factor[:, None]).to(tl.float16), keys) * (unit * keys_unit)[:, None]
    else:
        product = dot(x.to(keys.dtype), keys)
    return product


@triton.jit
def dot_inverse(x, tile, unit):
    """With a tile of T. See pairs.py."""
    return dot_keys(x, tile, unit, TOP_OF_HALF) if tile.dtype == tl.float16 else dot(x, tile, x)


@triton.jit
def dot_in_parts(x, tile, total, EXACT: tl.constexpr):
    """If EXACT, x keeps 16 bits and not 8. Under a beta above 1 and no decay, its roundings would add up."""
    high = x.to(tile.dtype)
    if EXACT and tile.dtype == tl.bfloat16:
        total = dot((x - high.to(tl.float32)).to(tl.bfloat16), tile, total)
    return dot(high, tile, total)


@triton.jit
def dot_erased(x, tile, total, NOTES, slot, EXACT: tl.constexpr):
    """With a tile of ES, which hopper/ writes in fp16."""
    if tile.dtype == tl.float16:
        total += dot_keys(x, tile, load_note(NOTES, slot, NOTE_ES_UNIT, STRIP))
    else:
        total = dot_in_parts(x, tile, total, EXACT)
    return total


@triton.jit
def transposed(x, identity):
    """In fp32. As an operand of a product, a 16-bit tile is prefetched to shared memory, and takes no registers."""
    if x.dtype == identity.dtype and x.dtype == tl.bfloat16:
        result = dot(tl.trans(x), identity)
    else:
        result = tl.trans(x).to(tl.float32)
    return result


@triton.jit
def load_note(NOTES, slot, FIELD: tl.constexpr, SIZE: tl.constexpr):
    return tl.load(notes_of(NOTES, slot) + FIELD + tl.arange(0, SIZE))


@triton.jit
def load_tile(X, slot, WIDTH: tl.constexpr, DESCRIBED: tl.constexpr):
    """X is a tensor descriptor if DESCRIBED, and otherwise a pointer."""
    if DESCRIBED:
        x = X.load([slot * CHUNK, 0])
    else:
        x = tl.load(work_tile(X, slot, tl.arange(0, CHUNK), tl.arange(0, WIDTH), CHUNK, WIDTH))
    return x


@triton.jit
def find_sequence(program, SEQUENCES, length, heads, span=None):
    """A program's first row, tokens and first slot. With a `span`, it has so many chunks of a sequence."""
    number, head = program // heads, program % heads
    if SEQUENCES is not None:
        entry = SEQUENCES + 3 * number
        first, count, chunk = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    elif span is not None:
        parts = tl.cdiv(length, span * CHUNK)
        sequence, skipped = number // parts, number % parts * span
        first, chunk = sequence * length + skipped * CHUNK, sequence * tl.cdiv(length, CHUNK) + skipped
        count = tl.minimum(length - skipped * CHUNK, span * CHUNK)
    else:
        first, count, chunk = number * length, length, number * tl.cdiv(length, CHUNK)
    return first.to(tl.int64) * heads + head, count, chunk * heads + head


@triton.jit
def state_strip(X, KD: tl.constexpr, VD: tl.constexpr, KP: tl.constexpr, SD: tl.constexpr):
    """This program's part of the first VD columns of a [sequences, heads, KD, SD] tensor, transposed."""
    values, keys = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, KP)[None, :]
    return X + tl.program_id(0).to(tl.int64) * (KD * SD) + (keys * SD + values), (keys < KD) & (values < VD)


@triton.jit
def load_state(X, KD: tl.constexpr, VD: tl.constexpr, KP: tl.constexpr, SD: tl.constexpr):
    state = tl.zeros((STRIP, KP), tl.float32)
    if X is not None:
        at, inside = state_strip(X, KD, VD, KP, SD)
        state += tl.load(at, mask=inside, other=0.0).to(tl.float32)
    return state


@triton.jit
def store_state(X, state, KD: tl.constexpr, KP: tl.constexpr, SD: tl.constexpr):
    if X is not None:
        at, inside = state_strip(X, KD, SD, KP, SD)
        tl.store(at, state, mask=inside)


@triton.jit
def summary_start(KP: tl.constexpr, VP: tl.constexpr):
    """This program's part of [0 | I]. See parts.py."""
    return (tl.program_id(1) * STRIP + tl.arange(0, STRIP)[:, None] - VP == tl.arange(0, KP)[None, :]).to(tl.float32)


@triton.jit(do_not_specialize=["length", "heads", "span"])
def scan_kernel(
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
    WD: tl.constexpr,
    dtype: tl.constexpr,
    V,
    W,
    QS,
    ES,
    KS,
    P,
    T,
    NOTES,
    INITIAL,
    FINAL,
    STATES,
    U,
    OUT,
    DOUT,
    DFINAL,
    DINITIAL,
    DSTATES,
    DR,
):
    """STATES gets the state before each chunk, and DSTATES the gradient of the state after it.

    Any result may be None. The first and last states have rows of SD, which is VD unless sequences are cut into parts.
    """
    steps, keys, columns = tl.arange(0, CHUNK), tl.arange(0, KP), tl.program_id(1) * STRIP + tl.arange(0, STRIP)
    origin, count, first_slot = find_sequence(tl.program_id(0), SEQUENCES, length, heads, span)
    chunks = tl.cdiv(count, CHUNK)
    exact: tl.constexpr = KP > 128 and DSTATES is not None  # Narrower keys get this from hopper/.
    if ONWARD and tl.program_id(2) == 0:
        state = summary_start(KP, VP) if STATES is None and OUT is None else load_state(INITIAL, KD, VD, KP, SD)
        identity = (steps[:, None] == steps[None, :]).to(dtype)
        for n in tl.range(chunks, num_stages=STAGES):  # Said here, it prefetches the notes too.
            slot, chunk = first_slot + n * heads, (origin + (n * heads).to(tl.int64) * CHUNK, heads, count - n * CHUNK)
            fade, unit = load_note(NOTES, slot, NOTE_FADE, KP), load_note(NOTES, slot, NOTE_KS_UNIT, STRIP)
            before, v = state.to(dtype), load_input(V, chunk, columns, VD)
            if STATES is not None:
                tl.store(work_tile(STATES, slot, columns, keys, VP, KP), before)
            update = tl.trans(v)
            if WD:
                if WD == 1:
                    written = transposed(v, identity) * load_note(NOTES, slot, NOTE_BETA, CHUNK)[None, :]
                else:
                    written = transposed(v, identity) * transposed(load_input(W, chunk, columns, WD), identity)
                residual = dot_erased(state, tl.trans(load_tile(ES, slot, KP, DESCRIBED)), written, NOTES, slot, exact)
                t_unit = load_note(NOTES, slot, NOTE_T_UNIT, STRIP)
                update = dot_inverse(residual, tl.trans(load_tile(T, slot, CHUNK, DESCRIBED)), t_unit)
            state *= fade[None, :]
            if OUT is not None:
                out = dot(before, tl.trans(load_tile(QS, slot, KP, DESCRIBED)))
                out = dot(update.to(dtype), tl.trans(load_tile(P, slot, CHUNK, DESCRIBED)), out)
                store_input(OUT, tl.trans(out.to(OUT.dtype.element_ty)), chunk, columns, VD)
            change = dot_keys(update, load_tile(KS, slot, KP, DESCRIBED), unit)
            if U is not None:
                store_input(U, tl.trans(update.to(dtype)), chunk, columns, VD)
            state += change
        store_state(FINAL, state, KD, KP, SD)
    elif DOUT is not None:
        dstate = load_state(DFINAL, KD, VD, KP, SD)
        for done in tl.range(chunks, num_stages=STAGES):
            n = chunks - 1 - done
            slot, chunk = first_slot + n * heads, (origin + (n * heads).to(tl.int64) * CHUNK, heads, count - n * CHUNK)
            fade, unit = load_note(NOTES, slot, NOTE_FADE, KP), load_note(NOTES, slot, NOTE_KS_UNIT, STRIP)
            dout = tl.trans(load_input(DOUT, chunk, columns, VD).to(dtype))
            dr = dot_keys(dstate, tl.trans(load_tile(KS, slot, KP, DESCRIBED)), unit)
            dr = dot(dout, load_tile(P, slot, CHUNK, DESCRIBED), dr)
            if DSTATES is not None:
                tl.store(work_tile(DSTATES, slot, columns, keys, VP, KP), dstate.to(dtype))
            dstate = dstate * fade[None, :]
            dstate = dot(dout, load_tile(QS, slot, KP, DESCRIBED), dstate)
            if WD:
                dr = dot_inverse(dr, load_tile(T, slot, CHUNK, DESCRIBED), load_note(NOTES, slot, NOTE_T_UNIT, STRIP))
                dstate = dot_erased(dr, load_tile(ES, slot, KP, DESCRIBED), dstate, NOTES, slot, exact)
            if DR is not None:
                store_input(DR, tl.trans(dr.to(DR.dtype.element_ty)), chunk, columns, VD)
        store_state(DINITIAL, dstate, KD, KP, SD)
