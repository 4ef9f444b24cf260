"""edges.py and pairs.py for a decay for each channel, in one pass over the inputs."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere.async_copy import commit_group

from kernel_contract.gdn_ref.decay import FULL_ROOM, MOST_ROOM, TOP_LEVEL, room_taken
from kernel_contract.gdn_ref.hopper.decay import (
    factors_at,
    in_powers_of_two,
    store_parts,
    store_span,
    store_up_to,
    summed,
)
from kernel_contract.gdn_ref.hopper.inverse import write_inverse
from kernel_contract.gdn_ref.hopper.shared import (
    LOG2_E,
    TILE,
    at_stage,
    await_copies,
    barrier,
    by_row,
    fetch_tokens,
    flipped,
    in_rows,
    line_layout,
    memory_layout,
    new_notes,
    new_tile,
    new_tiles,
    places,
    product,
    product_layout,
    publish,
    read_steps,
    write_note,
    write_work,
)
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_BETA,
    NOTE_ES_UNIT,
    NOTE_FADE,
    NOTE_K_FACTOR,
    NOTE_KS_UNIT,
    NOTE_Q_FACTOR,
    NOTE_ROOM,
    find_chunk,
    fit_to_half,
    notes_of,
    of_keys,
)


@gluon.jit
def measure_tiles(tiles, factors, KP: gl.constexpr, NORMALISE: gl.constexpr):
    """As `measure_rows`."""
    layout: gl.constexpr = memory_layout(TILE, gl.bfloat16, 4)
    squares, sizes = gl.zeros((CHUNK, TILE), gl.float32, layout), gl.zeros((CHUNK, TILE), gl.float32, layout)
    for n in gl.static_range(KP // TILE):
        x = in_rows(tiles.index(n)).to(gl.float32)
        squares, sizes = squares + x * x, gl.maximum(sizes, gl.abs(x))
    if NORMALISE:
        factor = gl.rsqrt(gl.sum(squares, 1) + 1e-6)
        factors.store(factor)
        sizes *= factor[:, None]
    return gl.max(sizes)


@gluon.jit
def read_unit(tile, factors, NORMALISE: gl.constexpr):
    layout: gl.constexpr = product_layout(TILE, 4)
    x = tile.load(layout).to(gl.float32)
    return x * by_row(factors, layout) if NORMALISE else x


@gluon.jit(do_not_specialize=["length", "heads"])
def hopper_pair_kernel(
    Q,
    K,
    G,
    B,
    NOTES,
    CHUNKS,
    length,
    heads,
    scale,
    KD: gl.constexpr,
    GD: gl.constexpr,
    BD: gl.constexpr,
    NORMALISE: gl.constexpr,
    GROUP: gl.constexpr,
    KP: gl.constexpr,
    QS,
    ES,
    KS,
    P,
    T,
):
    """Without P, it is edges.py alone."""
    layout: gl.constexpr = product_layout(CHUNK, 4)
    line: gl.constexpr = line_layout(4)
    slot = gl.program_id(0)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    queries, keys = new_tiles(KP // TILE), new_tiles(KP // TILE)
    decays, gates = new_tile(G.dtype.element_ty), new_tile(B.dtype.element_ty if BD > 1 else gl.bfloat16)
    q_factors, k_factors, betas = at_stage(new_notes(3, 1), 0)
    for n in gl.static_range(KP // TILE):
        fetch_tokens(queries.index(n), Q, of_keys(chunk, GROUP), n * TILE, KD)
        fetch_tokens(keys.index(n), K, of_keys(chunk, GROUP), n * TILE, KD)
    fetch_tokens(decays, G, chunk, 0, KD)
    commit_group()
    channels = gl.arange(0, KP, line)
    first_step = gl.load(G + chunk[0] * KD + channels, (channels < KD) & (chunk[2] > 0), -104.0).to(gl.float32)
    if BD == 1:
        betas.store(read_steps(B, chunk))
    await_copies(0)
    q_largest = measure_tiles(queries, q_factors, KP, NORMALISE)
    k_largest = measure_tiles(keys, k_factors, KP, NORMALISE)
    to_half, unit = fit_to_half(k_largest, 8)
    room = FULL_ROOM - gl.maximum(room_taken(q_largest * scale), room_taken(k_largest))
    write_note(notes + NOTE_KS_UNIT, unit)
    if BD:  # This leaves room for gates up to 256.
        es_to_half, es_unit = fit_to_half(k_largest * gl.exp2(gl.max(in_powers_of_two(first_step), 0)), 6)
        write_note(notes + NOTE_ES_UNIT, es_unit)
    write_note(notes + NOTE_ROOM, room)
    if NORMALISE:
        write_note(notes + NOTE_Q_FACTOR, q_factors.load(line))
        write_note(notes + NOTE_K_FACTOR, k_factors.load(line))
    if BD == 1:
        write_note(notes + NOTE_BETA, betas.load(line))

    t, s = places(CHUNK, layout)
    p, a = gl.zeros((CHUNK, CHUNK), gl.float32, layout), gl.zeros((CHUNK, CHUNK), gl.float32, layout)
    diagonal = gl.zeros((CHUNK,), gl.float32, gl.SliceLayout(1, layout))
    for n in tl.range(KP // TILE, disable_licm=True):
        parts, up_to, before, first = (new_tile(), new_tile()), new_tile(), new_tile(), n * TILE
        await_copies(0)
        if BD > 1:
            fetch_tokens(gates, B, chunk, first, KD)
        commit_group()
        store_parts(parts, in_powers_of_two(decays.load(layout).to(gl.float32)), 2)
        store_up_to(up_to, 0)
        store_up_to(before, -1)
        publish()
        fetch_tokens(decays, G, chunk, first + TILE, KD)
        commit_group()
        until_end = summed(flipped(before), parts)
        k = read_unit(keys.index(n), k_factors, NORMALISE)
        write_work(KS, (k * to_half if BD else k) * gl.exp2(until_end), slot, first, KP)
        since_start, q = gl.exp2(summed(up_to, parts)), read_unit(queries.index(n), q_factors, NORMALISE) * scale
        gl.store(notes + NOTE_FADE + first + s + 0 * t, since_start, t == CHUNK - 1)
        diagonal += gl.sum(q * k, 1)
        write_work(QS, q * since_start, slot, first, KP)
        await_copies(1)
        if BD:
            b = by_row(betas, layout) if BD == 1 else gates.load(layout).to(gl.float32)
            write_work(ES, k * b * since_start * -es_to_half, slot, first, KP)

        level = gl.to_tensor(-1 if P is None else TOP_LEVEL)
        while tl.condition(level >= 0, disable_licm=True):
            within, span = s >= t >> (level + 1) << (level + 1), new_tile()
            store_span(span, level)
            publish()
            total = summed(span, parts)
            barrier()
            later, earlier, level = factors_at(level, total, gl.minimum(room, MOST_ROOM) * LOG2_E)
            # Never rounded to bf16: every later result inherits the error of these products.
            operands, k = (new_tile(gl.float32), new_tile(gl.float32)), read_unit(keys.index(n), k_factors, NORMALISE)
            operands[0].store(k * earlier)
            operands[1].store(read_unit(queries.index(n), q_factors, NORMALISE) * scale * later)
            publish()
            p += gl.where(within, product(operands[1], flipped(operands[0])), 0.0)
            if BD:
                barrier()
                operands[1].store(k * later * (by_row(betas, layout) if BD == 1 else gates.load(layout).to(gl.float32)))
                publish()
                a += gl.where(within, product(operands[1], flipped(operands[0])), 0.0)
            barrier()
    await_copies(0)
    if P is not None:
        write_work(P, gl.where(s < t, p, gl.where(s == t, diagonal[:, None], 0.0)), slot)
        if BD:
            write_inverse(T, gl.where(s < t, a, 0.0), slot, notes)
