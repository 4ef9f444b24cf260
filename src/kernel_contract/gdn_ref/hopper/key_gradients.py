"""key_gradients.py for a decay for each channel.

One program stays on each multiprocessor and takes one piece after another: 64 of a slot's channels. The next piece's
inputs and two blocks of values are always on their way.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere.async_copy import commit_group
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from kernel_contract.gdn_ref.decay import MOST_ROOM, TOP_LEVEL
from kernel_contract.gdn_ref.hopper.decay import (
    factors_at,
    in_powers_of_two,
    start_sum,
    store_parts,
    store_span,
    store_up_to,
    summed,
)
from kernel_contract.gdn_ref.hopper.shared import (
    LOG2_E,
    TILE,
    afresh,
    at_stage,
    await_copies,
    barrier,
    by_column,
    by_row,
    fetch_note,
    fetch_tokens,
    fetch_work,
    flipped,
    memory_layout,
    new_notes,
    new_tile,
    new_tiles,
    places,
    product_layout,
    publish,
    start_product,
    write_result,
    write_tokens,
)
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_BETA,
    NOTE_DIAGONAL,
    NOTE_FADE,
    NOTE_K_FACTOR,
    NOTE_Q_FACTOR,
    NOTE_ROOM,
    find_chunk,
    of_keys,
)


@gluon.jit
def piece_at(turn, turns, KP: gl.constexpr):
    """Its slot and its first key. Past this program's last piece, that one is fetched again."""
    piece = gl.program_id(0) + gl.minimum(turn, turns - 1) * gl.num_programs(0)
    return piece // (KP // TILE), piece % (KP // TILE) * TILE


@gluon.jit
def fetch_values(ring, tensors, where, block, turns, KP: gl.constexpr, VD: gl.constexpr, VP: gl.constexpr):
    slot, first_key = piece_at(block // (VP // TILE), turns, KP)
    chunk, first = find_chunk(slot, where[0], where[1], where[2]), block % (VP // TILE) * TILE
    for n in gl.static_range(2):
        fetch_work(ring[n].index(block % 2), tensors[n], slot, first, first_key, VP, KP)
    for n in gl.static_range(2, len(ring)):
        fetch_tokens(ring[n].index(block % 2), tensors[n], chunk, first, VD)
    commit_group()


@gluon.jit
def fetch_piece(tiles, notes, tensors, where, turn, turns, sizes: gl.constexpr):
    """dP and dA are rings of two, since they stay in use to the end."""
    q, k, g, b, dp, da = tiles
    diagonal, fade, room, q_factor, k_factor, beta = notes
    Q, K, G, B, DP, DA, NOTES = tensors
    KD: gl.constexpr = sizes[0]
    KP: gl.constexpr = sizes[1]
    BD: gl.constexpr = sizes[2]
    NORMALISE: gl.constexpr = sizes[3]
    GROUP: gl.constexpr = sizes[4]
    slot, first = piece_at(turn, turns, KP)
    chunk = find_chunk(slot, where[0], where[1], where[2])
    fetch_tokens(q, Q, of_keys(chunk, GROUP), first, KD)
    fetch_tokens(k, K, of_keys(chunk, GROUP), first, KD)
    fetch_tokens(g, G, chunk, first, KD)
    fetch_work(dp.index(turn % 2), DP, slot)
    fetch_note(diagonal, NOTES, slot, NOTE_DIAGONAL)
    fetch_note(fade, NOTES, slot, NOTE_FADE + first)
    fetch_note(room, NOTES, slot, NOTE_ROOM)
    if NORMALISE:
        fetch_note(q_factor, NOTES, slot, NOTE_Q_FACTOR)
        fetch_note(k_factor, NOTES, slot, NOTE_K_FACTOR)
    if BD:
        fetch_work(da.index(turn % 2), DA, slot)
    if BD == 1:
        fetch_note(beta, NOTES, slot, NOTE_BETA)
    elif BD:
        fetch_tokens(b, B, chunk, first, KD)
    commit_group()


@gluon.jit
def keep_within(pairs, level, COUNT: gl.constexpr):
    """No lower level needs the others."""
    layout: gl.constexpr = memory_layout(CHUNK, gl.bfloat16, gl.num_warps())
    t, s = places(CHUNK, layout)
    for n in gl.static_range(COUNT):
        pairs[n].store(gl.where(s >= t >> (level + 1) << (level + 1), pairs[n].load(layout), 0.0))


@gluon.jit(do_not_specialize=["length", "heads", "slots"])
def hopper_key_gradient_kernel(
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
    VD: gl.constexpr,
    VP: gl.constexpr,
    slots,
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
    """A scalar gate's DB has a row of partial sums for each piece."""
    layout: gl.constexpr = product_layout(TILE, gl.num_warps())
    sizes: gl.constexpr = (KD, KP, BD, NORMALISE, GROUP)
    where, turns = (CHUNKS, length, heads), gl.cdiv(slots * (KP // TILE) - gl.program_id(0), gl.num_programs(0))
    of_pieces, of_blocks = (Q, K, G, B, DP, DA, NOTES), (STATES, DSTATES, DOUT, U, DR)
    queries, keys, decays = new_tile(), new_tile(), new_tile(G.dtype.element_ty)
    gates, notes = new_tile(B.dtype.element_ty if BD > 1 else gl.bfloat16), at_stage(new_notes(6, 1), 0)
    tiles = queries, keys, decays, gates, new_tiles(2), new_tiles(2)
    diagonals, fade, rooms, q_factor, k_factor, beta = notes
    ring = (new_tiles(2), new_tiles(2), new_tiles(2), new_tiles(2)) + ((new_tiles(2),) if BD else ())
    parts, operands = (new_tile(), new_tile()), (new_tile(), new_tile(), new_tile())
    span, triangle, at_end = new_tile(), new_tiles(1), new_notes(1, 1)[0].index(0)
    up_to = triangle.index(0)
    store_up_to(up_to, 0)
    for block in gl.static_range(2):
        fetch_values(ring, of_blocks, where, gl.to_tensor(block), turns, KP, VD, VP)
    fetch_piece(tiles, notes, of_pieces, where, gl.to_tensor(0), turns, sizes)

    for turn in tl.range(turns, disable_licm=True):
        # Through the states.
        dq, dk, de, overlap = None, None, None, gl.zeros((CHUNK, TILE), gl.float32, layout)
        for n in gl.static_range(VP // TILE):
            number = turn * (VP // TILE) + n
            state, dstate = ring[0].index(number % 2), ring[1].index(number % 2)
            await_copies(2 if n < 2 else 1)
            dq = start_product(ring[2].index(number % 2), state, dq)
            dk = start_product(ring[3].index(number % 2), dstate, dk)
            if BD:
                de = start_product(ring[4].index(number % 2), state, de)
            overlap += state.load(layout).to(gl.float32) * dstate.load(layout).to(gl.float32)
            if BD:
                dq, dk, de = warpgroup_mma_wait(0, (dq, dk, de))
            else:
                dq, dk = warpgroup_mma_wait(0, (dq, dk))
            barrier()
            fetch_values(ring, of_blocks, where, number + 2, turns, KP, VD, VP)

        await_copies(2 if VP > TILE else 1)
        room = gl.minimum(by_row(rooms, layout), MOST_ROOM) * LOG2_E
        g = in_powers_of_two(decays.load(layout).to(gl.float32))
        store_parts(parts, g, 2)
        publish()
        since_start, until_end = start_sum(up_to, parts, 2), start_sum(flipped(up_to), parts, 2)
        q, k = queries.load(layout).to(gl.float32) * scale, keys.load(layout).to(gl.float32)
        if NORMALISE:
            q, k = q * by_row(q_factor, layout), k * by_row(k_factor, layout)
        pairs, diagonal = at_stage(tiles[4:], turn % 2), by_row(diagonals, layout)
        overlap *= by_column(fade, layout)
        slot, first = piece_at(turn, turns, KP)
        chunk = find_chunk(slot, CHUNKS, length, heads)
        since_start, until_end = warpgroup_mma_wait(0, (since_start, until_end))
        since_start = gl.exp2(since_start)
        dq, dk = dq * since_start, dk * gl.exp2(until_end - g)
        to_end = gl.where(places(TILE, layout)[0] < chunk[2] - 1, k * dk, 0.0)  # The last step's span is empty.
        at_end.store(gl.sum(overlap + to_end, 0))
        flow = q * dq - to_end
        if BD:
            b = by_row(beta, layout) if BD == 1 else gates.load(layout).to(gl.float32)
            de *= -since_start
            flow += k * b * de
        dq, dk = dq + diagonal * k, dk + diagonal * q
        barrier()
        fetch_piece(tiles, notes, of_pieces, where, turn + 1, turns, sizes)

        # Through pairs of steps.
        level = gl.to_tensor(TOP_LEVEL)
        while tl.condition(level >= 0, disable_licm=True):
            if level < TOP_LEVEL:
                keep_within(pairs, level, 2 if BD else 1)
            store_span(span, level)
            publish()
            later, earlier, level = factors_at(level, summed(span, parts), room)
            operands[0].store((k * earlier).to(gl.bfloat16))
            operands[1].store((q * later).to(gl.bfloat16))
            if BD:
                operands[2].store((k * later * b).to(gl.bfloat16))
            publish()
            onward = start_product(pairs[0], operands[0])
            back = start_product(flipped(pairs[0]), operands[1])
            if BD:
                erasing = start_product(pairs[1], operands[0])
                back = start_product(flipped(pairs[1]), operands[2], back)
                onward, back, erasing = warpgroup_mma_wait(0, (onward, back, erasing))
                de += erasing * later
                flow += erasing * operands[2].load(layout).to(gl.float32)
            else:
                onward, back = warpgroup_mma_wait(0, (onward, back))
            dq, dk = dq + onward * later, dk + back * earlier
            flow += onward * operands[1].load(layout).to(gl.float32)
            flow -= back * operands[0].load(layout).to(gl.float32)
            barrier()

        store_parts(operands, flow, 3)
        publish()
        dg = start_sum(flipped(triangle.index(afresh(0))), operands, 3)
        write_result(DQ, dq * scale, parts[0], chunk, first, KD)
        write_result(DK, dk + de * b if BD else dk, parts[1], chunk, first, KD)
        if BD == 1:
            piece = slot.to(gl.int64) * (KP // TILE) + first // TILE
            gl.store(DB + piece * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(1, layout)), gl.sum(de * k, 1))
        elif BD:
            write_result(DB, de * k, span, chunk, first, KD)
        write_tokens(DG, warpgroup_mma_wait(0, (dg,)) + by_column(at_end, layout), chunk, first, KD)
    await_copies(0)
