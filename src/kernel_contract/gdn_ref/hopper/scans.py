"""The scans of the members that erase. Four warps carry the state, and four more copy chunks in and results out.

A chunk's tiles make one stage of a ring. `filled` says that they have landed, and `done` that its results are in them.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kernel_contract.gdn_ref.hopper.shared import (
    TILE,
    at_stage,
    barrier,
    fetch_note,
    fetch_tokens,
    fetch_work,
    in_rows,
    new_notes,
    new_tiles,
    places,
    product_layout,
    work_places,
    write_tokens,
)
from kernel_contract.gdn_ref.hopper.steps import scalar_step_back, scalar_step_onward, step_back, step_onward
from kernel_contract.gdn_ref.scans import find_sequence
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_BETA,
    NOTE_ES_FACTOR,
    NOTE_ES_UNIT,
    NOTE_FADE,
    NOTE_KS_FACTOR,
    NOTE_KS_UNIT,
    NOTE_QS_FACTOR,
    NOTE_T_UNIT,
    of_keys,
)

_MOVERS = gl.constexpr(128)  # Threads.


class ScanKind(NamedTuple):
    key_size: int
    value_size: int
    padded_keys: int
    padded_values: int
    group: int
    write_width: int
    scalar: bool
    reverse: bool
    keeps: bool  # The states, and U or dR.
    reads: bool  # The queries and P.
    stages: int


@gluon.constexpr_function
def scan_kind(sizes, reverse, keeps, reads):
    """A scalar decay has smaller stages, and room for three."""
    fields: tuple[Any, ...] = (*sizes, reverse, keeps, reads, 3 if sizes[-1] else 2)
    return ScanKind(*(getattr(each, "value", each) for each in fields))


@gluon.jit
def new_ring(W, kind: gl.constexpr):
    """In the order of steps.py. The compiler drops the tiles that a scan does not use."""
    count: gl.constexpr = kind.stages
    width: gl.constexpr = kind.padded_keys
    ring = new_tiles(count), new_tiles(count, width), new_tiles(count, TILE, gl.float16), new_tiles(count)
    ring += new_notes(1, count)
    if kind.scalar:
        ring += new_tiles(count, width), new_tiles(count, width)
        ring += new_notes(5, count)
    else:
        ring += new_tiles(count, width, gl.float16), new_tiles(count, width), new_tiles(count, width, gl.float16)
        ring += (new_tiles(count, TILE, W.dtype.element_ty),)
        ring += new_notes(1, count, width) + new_notes(3, count)
    return ring


@gluon.jit
def new_signals(count: gl.constexpr, arrivals: gl.constexpr):
    signals = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(count):
        mbarrier.init(signals.index(stage), arrivals)
    return signals


@gluon.jit
def chunk_at(sequence, turn, REVERSE: gl.constexpr):
    """Its slot and its place."""
    origin, heads, count, first_slot = sequence
    n = gl.cdiv(count, CHUNK) - 1 - turn if REVERSE else turn
    return first_slot + n * heads, (origin + (n * heads).to(gl.int64) * CHUNK, heads, count - n * CHUNK)


@gluon.jit
def fetch_scalar_keys(stage, tensors, NOTES, slot, chunk, kind: gl.constexpr):
    k, q, fade, es_factor, ks_factor, qs_factor, beta = stage
    fetch_tokens(k, tensors[1], of_keys(chunk, kind.group), 0, kind.key_size)
    fetch_note(fade, NOTES, slot, NOTE_FADE)
    fetch_note(es_factor, NOTES, slot, NOTE_ES_FACTOR)
    fetch_note(ks_factor, NOTES, slot, NOTE_KS_FACTOR)
    if not kind.reverse:
        fetch_note(beta, NOTES, slot, NOTE_BETA)
    if kind.reads:
        fetch_tokens(q, tensors[0], of_keys(chunk, kind.group), 0, kind.key_size)
        fetch_note(qs_factor, NOTES, slot, NOTE_QS_FACTOR)


@gluon.jit
def fetch_edges(stage, tensors, NOTES, slot, chunk, kind: gl.constexpr):
    es, qs, ks, w, fade, es_unit, ks_unit, beta = stage
    QS, ES, KS, W = tensors
    fetch_work(es, ES, slot, 0, 0, CHUNK, kind.padded_keys)
    fetch_work(ks, KS, slot, 0, 0, CHUNK, kind.padded_keys)
    fetch_note(fade, NOTES, slot, NOTE_FADE)
    fetch_note(es_unit, NOTES, slot, NOTE_ES_UNIT)
    fetch_note(ks_unit, NOTES, slot, NOTE_KS_UNIT)
    if kind.reads:
        fetch_work(qs, QS, slot, 0, 0, CHUNK, kind.padded_keys)
    if not kind.reverse and kind.write_width == 1:
        fetch_note(beta, NOTES, slot, NOTE_BETA)
    elif not kind.reverse:
        fetch_tokens(w, W, chunk, gl.program_id(1) * TILE, kind.value_size)


@gluon.jit
def fill(ring, filled, sequence, turn, VALUES, given, kind: gl.constexpr):
    NOTES, P, T = given[:3]
    if turn < gl.cdiv(sequence[2], CHUNK):
        stage = at_stage(ring, turn % kind.stages)
        slot, chunk = chunk_at(sequence, turn, kind.reverse)
        fetch_tokens(stage[0], VALUES, chunk, gl.program_id(1) * TILE, kind.value_size)
        fetch_work(stage[2], T, slot)
        fetch_note(stage[4], NOTES, slot, NOTE_T_UNIT)
        if kind.reads:
            fetch_work(stage[3], P, slot)
        if kind.scalar:
            fetch_scalar_keys(stage[5:], given[3:], NOTES, slot, chunk, kind)
        else:
            fetch_edges(stage[5:], given[3:], NOTES, slot, chunk, kind)
        async_copy.mbarrier_arrive(filled.index(turn % kind.stages), increment_count=False)


@gluon.jit
def move(ring, filled, done, sequence, VALUES, given, STATES, STRIPS, kind: gl.constexpr):
    first = gl.program_id(1) * TILE
    for early in range(kind.stages):
        fill(ring, filled, sequence, early, VALUES, given, kind)
    for turn in range(gl.cdiv(sequence[2], CHUNK)):
        values, kept = at_stage(ring[:2], turn % kind.stages)
        mbarrier.wait(done.index(turn % kind.stages), turn // kind.stages % 2)
        if STRIPS is not None:
            strip = in_rows(values)
        if STATES is not None:
            state = in_rows(kept)
        barrier()
        fill(ring, filled, sequence, turn + kind.stages, VALUES, given, kind)
        slot, chunk = chunk_at(sequence, turn, kind.reverse)
        if STRIPS is not None:
            write_tokens(STRIPS, strip, chunk, first, kind.value_size)
        if STATES is not None:
            gl.store(work_places(STATES, slot, first, 0, kind.padded_keys, kind.padded_values, kind.padded_keys), state)


@gluon.jit
def carry(state, ring, filled, done, chunks, kind: gl.constexpr):
    for turn in tl.range(chunks, disable_licm=True):
        stage = at_stage(ring, turn % kind.stages)
        mbarrier.wait(filled.index(turn % kind.stages), turn // kind.stages % 2)
        if kind.scalar and kind.reverse:
            state = scalar_step_back(state, stage, kind)
        elif kind.scalar:
            state = scalar_step_onward(state, stage, kind)
        elif kind.reverse:
            state = step_back(state, stage, kind)
        else:
            state = step_onward(state, stage, kind)
        barrier()
        mbarrier.arrive(done.index(turn % kind.stages))
    return (state,)


@gluon.jit
def run_scan(state, sequence, VALUES, given, STATES, STRIPS, kind: gl.constexpr):
    ring, filled, done = new_ring(given[-1], kind), new_signals(kind.stages, _MOVERS), new_signals(kind.stages, 1)
    return gl.warp_specialize(
        [
            (carry, (state, ring, filled, done, gl.cdiv(sequence[2], CHUNK), kind)),
            (move, (ring, filled, done, sequence, VALUES, given, STATES, STRIPS, kind)),
        ],
        [_MOVERS // 32],
        [232],
    )[0]


@gluon.jit
def end_places(X, KD: gl.constexpr, VD: gl.constexpr, KP: gl.constexpr, SD: gl.constexpr):
    """As `state_strip`."""
    values, keys = places(KP, product_layout(KP, 4))
    values += gl.program_id(1) * TILE
    return X + gl.program_id(0).to(gl.int64) * (KD * SD) + (keys * SD + values), (keys < KD) & (values < VD)


@gluon.jit
def read_end(X, KD: gl.constexpr, VD: gl.constexpr, KP: gl.constexpr, SD: gl.constexpr):
    state = gl.zeros((TILE, KP), gl.float32, product_layout(KP, 4))
    if X is not None:
        at, inside = end_places(X, KD, VD, KP, SD)
        state = gl.load(at, inside, 0.0).to(gl.float32)
    return state


@gluon.jit
def write_end(X, state, KD: gl.constexpr, SD: gl.constexpr):
    if X is not None:
        at, inside = end_places(X, KD, SD, state.shape[1], SD)
        gl.store(at, state, inside)


@gluon.jit(do_not_specialize=["length", "heads", "span"])
def hopper_scan_kernel(
    SEQUENCES,
    length,
    heads,
    span,
    KD: gl.constexpr,
    VD: gl.constexpr,
    KP: gl.constexpr,
    VP: gl.constexpr,
    SD: gl.constexpr,
    ONWARD: gl.constexpr,
    GROUP: gl.constexpr,
    WD: gl.constexpr,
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
    V,
    given,
):
    """It is `given` the notes, P and T, and then q and k under a scalar decay, and otherwise QS, ES, KS and w."""
    sizes: gl.constexpr = (KD, VD, KP, VP, GROUP, WD, len(given) == 5)
    origin, count, first_slot = find_sequence(gl.program_id(0), SEQUENCES, length, heads, span)
    sequence = origin, heads, count, first_slot
    if ONWARD and gl.program_id(2) == 0:
        if STATES is None and OUT is None:  # [0 | I]. See parts.py.
            values, keys = places(KP, product_layout(KP, 4))
            state = (gl.program_id(1) * TILE + values - VP == keys).to(gl.float32)
        else:
            state = read_end(INITIAL, KD, VD, KP, SD)
        onward: gl.constexpr = scan_kind(sizes, False, STATES is not None, OUT is not None)
        write_end(FINAL, run_scan(state, sequence, V, given, STATES, U if OUT is None else OUT, onward), KD, SD)
    elif DOUT is not None:
        back: gl.constexpr = scan_kind(sizes, True, DSTATES is not None, True)
        write_end(
            DINITIAL, run_scan(read_end(DFINAL, KD, VD, KP, SD), sequence, DOUT, given, DSTATES, DR, back), KD, SD
        )
