"""One chunk of each scan, on tiles that have landed. See scans.py and scalar_scans.py in the folder above.

A step that `keeps` its work leaves the state in `kept`, and U or dR in place of the values. One that `reads` leaves the
output there.

Where beta is above 1 and nothing decays, roundings stay in the state for long and add up. So the backward's products
take their operands in two bf16 parts, or in fp16. Short keys overlap more, so with them the forward takes
parts too. A product with T is always in fp16.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from kernel_contract.gdn_ref.hopper.shared import (
    by_column,
    by_row,
    flipped,
    leading_bits,
    product_layout,
    start_product,
)
from kernel_contract.gdn_ref.tiles import CHUNK, TOP_OF_HALF, fit_to_half

_SHORT = gl.constexpr(96)


@gluon.jit
def start_in_parts(x, tile, total, EXACT: gl.constexpr):
    if EXACT:
        high, low = leading_bits(x).to(gl.bfloat16), (x - leading_bits(x)).to(gl.bfloat16)
        return start_product(high, tile, start_product(low, tile, total))
    else:
        return start_product(x, tile, total)


@gluon.jit
def start_in_half(x, tile, units, TARGET: gl.constexpr = 0):
    """With an fp16 tile. Also gives each row's unit, in which the product is counted."""
    width: gl.constexpr = tile.shape[1]
    rows: gl.constexpr = gl.SliceLayout(1, product_layout(width, 4))
    factor, unit = fit_to_half(gl.max(gl.abs(x), 1), TARGET)
    return start_product(x * factor[:, None], tile), (gl.convert_layout(unit, rows) * units.load(rows))[:, None]


@gluon.jit
def by_value(tile):
    return flipped(tile).load(product_layout(CHUNK, 4)).to(gl.float32)


@gluon.jit
def scalar_step_onward(state, stage, kind: gl.constexpr):
    layout: gl.constexpr = product_layout(CHUNK, 4)
    wide: gl.constexpr = state.type.layout
    short: gl.constexpr = kind.key_size < _SHORT
    values, kept, t, p, t_unit, k, q, fade, es_factor, ks_factor, qs_factor, beta = stage
    if kind.keeps:
        kept.store(state.to(gl.bfloat16))
    known = start_in_parts(state, flipped(k), None, short)
    if kind.reads:
        out = start_product(state, flipped(q))
    residual = by_value(values) * by_column(beta, layout)
    state *= by_row(fade, wide)
    erasing = by_column(es_factor, layout)
    residual += warpgroup_mma_wait(1 if kind.reads else 0, (known,)) * erasing
    update, unit = start_in_half(residual, flipped(t), t_unit, TOP_OF_HALF)
    until_end = by_column(ks_factor, layout)
    if kind.reads:
        out = warpgroup_mma_wait(1, (out,)) * by_column(qs_factor, layout)
    update = warpgroup_mma_wait(0, (update,)) * unit
    if kind.reads:
        out = start_product(update, flipped(p), out)
    state = start_in_parts(update * until_end, k, state, kind.keeps or short)
    if kind.reads:
        flipped(values).store(warpgroup_mma_wait(2 if short else 1, (out,)).to(gl.bfloat16))
    elif kind.keeps:
        flipped(values).store(update.to(gl.bfloat16))
    return warpgroup_mma_wait(0, (state,))


@gluon.jit
def scalar_step_back(dstate, stage, kind: gl.constexpr):
    layout: gl.constexpr = product_layout(CHUNK, 4)
    wide: gl.constexpr = dstate.type.layout
    values, kept, t, p, t_unit, k, q, fade, es_factor, ks_factor, qs_factor, _ = stage
    if kind.keeps:
        kept.store(dstate.to(gl.bfloat16))
    later = start_in_parts(dstate, flipped(k), None, kind.key_size < _SHORT)
    direct = start_product(flipped(values), p)
    dstate = start_in_parts(by_value(values) * by_column(qs_factor, layout), q, dstate * by_row(fade, wide), kind.keeps)
    until_end = by_column(ks_factor, layout)
    later, direct = warpgroup_mma_wait(2 if kind.keeps else 1, (later, direct))
    du = direct + later * until_end
    dr, unit = start_in_half(du, t, t_unit, TOP_OF_HALF)
    erasing = by_column(es_factor, layout)
    dr, dstate = warpgroup_mma_wait(0, (dr, dstate))
    dr *= unit
    dstate = start_in_parts(dr * erasing, k, dstate, kind.keeps)
    if kind.keeps:
        flipped(values).store(dr.to(gl.bfloat16))
    return warpgroup_mma_wait(0, (dstate,))


@gluon.jit
def step_onward(state, stage, kind: gl.constexpr):
    wide: gl.constexpr = state.type.layout
    values, kept, t, p, t_unit, es, qs, ks, w, fade, es_unit, ks_unit, beta = stage
    if kind.keeps:
        kept.store(state.to(gl.bfloat16))
    known, unit = start_in_half(state, flipped(es), es_unit)
    residual = by_value(values) * (by_column(beta, product_layout(CHUNK, 4)) if kind.write_width == 1 else by_value(w))
    residual += warpgroup_mma_wait(0, (known,)) * unit
    update, unit = start_in_half(residual, flipped(t), t_unit, TOP_OF_HALF)
    update = warpgroup_mma_wait(0, (update,)) * unit
    if kind.reads:
        out = start_product(update, flipped(p), start_product(state, flipped(qs)))
    change, unit = start_in_half(update, ks, ks_unit)
    state *= by_column(fade, wide)
    if kind.reads:
        flipped(values).store(warpgroup_mma_wait(1, (out,)).to(gl.bfloat16))
    elif kind.keeps:
        flipped(values).store(update.to(gl.bfloat16))
    return state + warpgroup_mma_wait(0, (change,)) * unit


@gluon.jit
def step_back(dstate, stage, kind: gl.constexpr):
    wide: gl.constexpr = dstate.type.layout
    values, kept, t, p, t_unit, es, qs, ks, _, fade, es_unit, ks_unit, _ = stage
    if kind.keeps:
        kept.store(dstate.to(gl.bfloat16))
    direct = start_product(flipped(values), p)
    later, unit = start_in_half(dstate, flipped(ks), ks_unit)
    dstate = start_product(flipped(values), qs, dstate * by_column(fade, wide))
    later, direct = warpgroup_mma_wait(1, (later, direct))
    du = direct + later * unit
    dr, unit = start_in_half(du, t, t_unit, TOP_OF_HALF)
    dr, dstate = warpgroup_mma_wait(0, (dr, dstate))
    dr *= unit
    change, unit = start_in_half(dr, es, es_unit)
    if kind.keeps:
        flipped(values).store(dr.to(gl.bfloat16))
    return dstate + warpgroup_mma_wait(0, (change,)) * unit
