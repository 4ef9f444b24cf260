"""scalar_gradients.py for Gated DeltaNet, with the sum over a group of heads and the normalisation too.

One program stays on each multiprocessor and takes one group's slots after another. Two blocks of values are always on
their way, which may be the next slot's.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere.async_copy import commit_group
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from kernel_contract.gdn_ref.hopper.shared import (
    TILE,
    at_stage,
    await_copies,
    barrier,
    by_column,
    by_row,
    fetch_note,
    fetch_tokens,
    fetch_work,
    flipped,
    line_layout,
    memory_layout,
    new_notes,
    new_tile,
    new_tiles,
    places,
    plus,
    product_layout,
    publish,
    start_product,
    write_result,
    write_tokens,
)
from kernel_contract.gdn_ref.tiles import (
    CHUNK,
    NOTE_BETA,
    NOTE_FADE,
    NOTE_K_FACTOR,
    NOTE_KS_FACTOR,
    NOTE_Q_FACTOR,
    NOTE_QS_FACTOR,
    NOTE_TOTAL,
    find_chunk,
    of_keys,
)


@gluon.jit
def plus_three(a, b, c, other_a, other_b, other_c):
    return a + other_a, b + other_b, c + other_c


@gluon.jit
def slot_at(turn, turns, GROUP: gl.constexpr):
    """Past this program's last slot, that one is fetched again."""
    turn = gl.minimum(turn, turns - 1)
    return (gl.program_id(0) + turn // GROUP * gl.num_programs(0)) * GROUP + turn % GROUP


@gluon.jit
def fetch_slot(tiles, tensors, where, turn, turns, KD: gl.constexpr, GROUP: gl.constexpr):
    queries, keys, notes = tiles
    Q, K, NOTES = tensors
    slot = slot_at(turn, turns, GROUP)
    chunk = of_keys(find_chunk(slot, where[0], where[1], where[2]), GROUP)
    fetch_tokens(queries.index(turn % 2), Q, chunk, 0, KD)
    fetch_tokens(keys.index(turn % 2), K, chunk, 0, KD)
    fields = NOTE_BETA, NOTE_TOTAL, NOTE_Q_FACTOR, NOTE_K_FACTOR, NOTE_QS_FACTOR, NOTE_KS_FACTOR, NOTE_FADE
    for n in gl.static_range(len(fields)):
        fetch_note(notes[n].index(turn % 2), NOTES, slot, fields[n])
    commit_group()


@gluon.jit
def fetch_block(ring, tensors, where, block, turns, VD: gl.constexpr, VP: gl.constexpr, GROUP: gl.constexpr):
    slot, first = slot_at(block // (VP // TILE), turns, GROUP), block % (VP // TILE) * TILE
    chunk = find_chunk(slot, where[0], where[1], where[2])
    for n in gl.static_range(4):
        fetch_tokens(ring[n].index(block % 2), tensors[n], chunk, first, VD)
    for n in gl.static_range(4, 6):
        fetch_work(ring[n].index(block % 2), tensors[n], slot, first, 0, VP, ring[n].shape[2])
    commit_group()


@gluon.jit
def write_unit_gradient(DX, dx, tile, factors, chunk, KD: gl.constexpr, NORMALISE: gl.constexpr):
    """`dx` takes the factors as constants. It leaves through the input's own tile, to be stored in whole rows."""
    layout: gl.constexpr = dx.type.layout
    if NORMALISE:
        y = tile.load(layout).to(gl.float32) * by_row(factors, layout)
        dx -= y * gl.sum(y * dx, 1)[:, None]
    write_result(DX, dx, tile, chunk, 0, KD)


@gluon.jit(do_not_specialize=["length", "heads", "slots"])
def hopper_scalar_gradient_kernel(
    Q,
    K,
    NOTES,
    CHUNKS,
    length,
    heads,
    slots,
    scale,
    KD: gl.constexpr,
    VD: gl.constexpr,
    KP: gl.constexpr,
    VP: gl.constexpr,
    NORMALISE: gl.constexpr,
    GROUP: gl.constexpr,
    V,
    DOUT,
    U,
    DR,
    STATES,
    DSTATES,
    DQ,
    DK,
    DV,
    DG,
    DB,
):
    wide: gl.constexpr = product_layout(KP, gl.num_warps())
    square: gl.constexpr = product_layout(CHUNK, gl.num_warps())
    plain: gl.constexpr = memory_layout(TILE, gl.bfloat16, gl.num_warps())
    line: gl.constexpr = line_layout(gl.num_warps())
    where, turns = (CHUNKS, length, heads), gl.cdiv(slots // GROUP - gl.program_id(0), gl.num_programs(0)) * GROUP
    of_slots, of_blocks = (Q, K, NOTES), (V, DOUT, U, DR, STATES, DSTATES)
    tiles, pairs = (new_tiles(2, KP), new_tiles(2, KP), new_notes(7, 2)), (new_tile(), new_tile())
    ring = new_tiles(2), new_tiles(2), new_tiles(2), new_tiles(2), new_tiles(2, KP), new_tiles(2, KP)
    fetch_slot(tiles, of_slots, where, gl.to_tensor(0), turns, KD, GROUP)
    for block in gl.static_range(2):
        fetch_block(ring, of_blocks, where, gl.to_tensor(block), turns, VD, VP, GROUP)

    for first_turn in tl.range(0, turns, GROUP, disable_licm=True):
        all_dq, all_dk = gl.zeros((CHUNK, KP), gl.float32, wide), gl.zeros((CHUNK, KP), gl.float32, wide)
        for member in tl.range(GROUP, disable_licm=True):
            turn = first_turn + member
            chunk = find_chunk(slot_at(turn, turns, GROUP), CHUNKS, length, heads)
            q, k = at_stage(tiles[:2], turn % 2)
            betas, totals, q_factor, k_factor, qs_factor, ks_factor, fade = at_stage(tiles[2], turn % 2)
            fetch_slot(tiles, of_slots, where, turn + 1, turns, KD, GROUP)

            dq, dk, de, dp, da, overlap = None, None, None, None, None, None
            dbeta = gl.zeros((CHUNK,), gl.float32, gl.SliceLayout(1, plain))
            for n in gl.static_range(VP // TILE):
                number = turn * (VP // TILE) + n
                v, dout, u, dr, state, dstate = at_stage(ring, number % 2)
                await_copies(2 if n < 2 else 1)
                dq, dk, de = start_product(dout, state, dq), start_product(u, dstate, dk), start_product(dr, state, de)
                dp, da = start_product(dout, flipped(u), dp), start_product(dr, flipped(u), da)
                overlap = start_product(state, flipped(dstate), overlap)  # Its trace is the gradient of the fade.
                written = dr.load(plain).to(gl.float32)
                dbeta += gl.sum(written * v.load(plain).to(gl.float32), 1)
                write_tokens(DV, written * by_row(betas, plain), chunk, n * TILE, VD)
                dq, dk, de, dp, da, overlap = warpgroup_mma_wait(0, (dq, dk, de, dp, da, overlap))
                barrier()
                fetch_block(ring, of_blocks, where, number + 2, turns, VD, VP, GROUP)

            t, s = places(CHUNK, square)
            dfade = gl.sum(gl.where(s == t, overlap, 0.0), 1)

            # Through the states.
            dq *= by_row(qs_factor, wide)
            dk *= by_row(ks_factor, wide)
            de *= -gl.exp2(by_row(totals, wide)) * by_row(k_factor, wide)
            queries, keys = q.load(wide).to(gl.float32), k.load(wide).to(gl.float32)
            read, to_end, erased = gl.reduce((dq * queries, dk * keys, de * keys), 1, plus_three)
            dk += de * by_row(betas, wide)

            # Through pairs of steps.
            qk, kk = start_product(q, flipped(k)), start_product(k, flipped(k))
            total, beta = by_row(totals, square), by_row(betas, square)
            weights = gl.exp2(total - by_column(totals, square))
            weights *= by_column(k_factor, square)
            dp = gl.where(s <= t, dp * weights * (by_row(q_factor, square) * scale), 0.0)
            da = gl.where(s < t, da * weights * -by_row(k_factor, square), 0.0)
            pairs[0].store(dp.to(gl.bfloat16))
            pairs[1].store((da * beta).to(gl.bfloat16))
            qk, kk = warpgroup_mma_wait(0, (qk, kk))
            terms = gl.where(s < t, dp * qk, 0.0) + da * kk * beta
            arriving, erasing = gl.sum(terms, 1), gl.sum(da * kk, 1)
            leaving = gl.sum(terms, 0)
            publish()
            dq = start_product(pairs[0], k, dq)
            dk = start_product(flipped(pairs[0]), q, dk)
            dk = start_product(flipped(pairs[1]), k, start_product(pairs[1], k, dk))

            rows: gl.constexpr = gl.SliceLayout(1, square)
            steps, erased = gl.arange(0, CHUNK, rows), gl.convert_layout(erased, rows)
            to_end = gl.where(steps < chunk[2] - 1, gl.convert_layout(to_end, rows), 0.0)  # The last span is empty.
            flow = arriving + gl.convert_layout(read, rows) + erased * betas.load(rows) - to_end
            flow = gl.convert_layout(flow, line) - gl.convert_layout(leaving, line)
            of_all = gl.sum(gl.convert_layout(to_end + dfade * fade.load(rows), line), 0)
            dbeta = gl.convert_layout(dbeta, line) + gl.convert_layout(erasing + erased, line)
            steps_here = gl.arange(0, CHUNK, line)
            offsets, inside = chunk[0] + steps_here * heads, steps_here < chunk[2]
            gl.store(DG + offsets, gl.associative_scan(flow, 0, plus, reverse=True) + of_all, inside)
            gl.store(DB + offsets, dbeta, inside)
            dq, dk = warpgroup_mma_wait(0, (dq, dk))
            all_dq, all_dk = (dq, dk) if GROUP == 1 else (all_dq + dq, all_dk + dk)
            barrier()

        last = first_turn + GROUP - 1
        shared = of_keys(find_chunk(slot_at(last, turns, GROUP), CHUNKS, length, heads), GROUP)
        write_unit_gradient(DQ, all_dq, tiles[0].index(last % 2), tiles[2][2].index(last % 2), shared, KD, NORMALISE)
        write_unit_gradient(DK, all_dk, tiles[1].index(last % 2), tiles[2][3].index(last % 2), shared, KD, NORMALISE)
    await_copies(0)
