"""pairs.py for Gated DeltaNet, and its notes, in one pass over q and k."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere.async_copy import commit_group
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from kernel_contract.gdn_ref.hopper.decay import (
    in_powers_of_two,
)
from kernel_contract.gdn_ref.hopper.inverse import write_inverse
from kernel_contract.gdn_ref.hopper.shared import (
    at_stage,
    await_copies,
    barrier,
    by_column,
    by_row,
    fetch_tokens,
    flipped,
    line_layout,
    new_notes,
    new_tiles,
    places,
    plus,
    product,
    product_layout,
    read_steps,
    start_product,
    write_note,
    write_work,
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
    NOTE_TOTAL,
    find_chunk,
    notes_of,
    of_keys,
)


@gluon.jit
def inverse_norms(products):
    t, s = places(CHUNK, product_layout(CHUNK, 4))
    return gl.rsqrt(gl.sum(gl.where(t == s, products, 0.0), 1) + 1e-6)


@gluon.jit(do_not_specialize=["length", "heads"])
def hopper_scalar_pair_kernel(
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
    P,
    T,
):
    layout: gl.constexpr = product_layout(CHUNK, 4)
    line: gl.constexpr = line_layout(4)
    slot = gl.program_id(0)
    chunk, notes = find_chunk(slot, CHUNKS, length, heads), notes_of(NOTES, slot)
    q, k = at_stage((new_tiles(1, KP), new_tiles(1, KP)), 0)
    totals, betas, q_factors, k_factors = at_stage(new_notes(4, 1), 0)
    g, beta = read_steps(G, chunk), read_steps(B, chunk)
    fetch_tokens(q, Q, of_keys(chunk, GROUP), 0, KD)
    fetch_tokens(k, K, of_keys(chunk, GROUP), 0, KD)
    commit_group()
    total = gl.associative_scan(in_powers_of_two(g), 0, plus)
    whole = gl.sum(gl.where(gl.arange(0, CHUNK, line) == CHUNK - 1, total, 0.0), 0)
    totals.store(total)
    betas.store(beta)
    await_copies(0)

    q_factor, k_factor = gl.full((CHUNK,), 1.0, gl.float32, line), gl.full((CHUNK,), 1.0, gl.float32, line)
    if NORMALISE:
        q_factors.store(inverse_norms(product(q, flipped(q))))
    p, a = warpgroup_mma_wait(0, (start_product(q, flipped(k)), start_product(k, flipped(k))))
    if NORMALISE:
        k_factors.store(inverse_norms(a))
    barrier()
    weights = gl.exp2(by_row(totals, layout) - by_column(totals, layout))
    if NORMALISE:
        q_factor, k_factor, weights = q_factors.load(line), k_factors.load(line), weights * by_column(k_factors, layout)
        p, a = p * by_row(q_factors, layout), a * by_row(k_factors, layout)
    write_note(notes + NOTE_TOTAL, total)
    write_note(notes + NOTE_BETA, beta)
    write_note(notes + NOTE_Q_FACTOR, q_factor)
    write_note(notes + NOTE_K_FACTOR, k_factor)
    write_note(notes + NOTE_FADE, gl.exp2(whole))
    write_note(notes + NOTE_QS_FACTOR, scale * q_factor * gl.exp2(total))
    write_note(notes + NOTE_ES_FACTOR, -beta * k_factor * gl.exp2(total))
    write_note(notes + NOTE_KS_FACTOR, k_factor * gl.exp2(whole - total))
    t, s = places(CHUNK, layout)
    write_work(P, gl.where(s <= t, p * scale * weights, 0.0), slot)
    write_inverse(T, gl.where(s < t, a * by_row(betas, layout) * weights, 0.0), slot, notes)
