"""T = (I + A)^-1, for a strictly lower triangle A. See pairs.py in the folder above."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernel_contract.gdn_ref.decay import TOP_LEVEL
from kernel_contract.gdn_ref.hopper.shared import (
    barrier,
    new_tile,
    places,
    product,
    product_layout,
    publish,
    write_note,
    write_work,
)
from kernel_contract.gdn_ref.tiles import CHUNK, NOTE_T_UNIT, TOP_OF_HALF, fit_to_half

_HALF_MAX = gl.constexpr(65504.0)


@gluon.jit
def join_blocks(a):
    """As `invert`. fp16 has the bits of TF32, and is far quicker."""
    t, s = places(CHUNK, product_layout(CHUNK, 4))
    negated, blocks = new_tile(gl.float16), new_tile(gl.float16)
    negated.store((-a).to(gl.float16))
    inverse = gl.where(t == s, 1.0, gl.where(s == t ^ 1, -a, 0.0))
    for level in gl.static_range(1, TOP_LEVEL + 1):
        blocks.store(inverse.to(gl.float16))
        publish()
        joins = gl.where(s >> level == (t >> level) ^ 1, product(inverse, negated), 0.0)
        inverse += product(joins, blocks)  # As an accumulator, it would make ptxas wait after every product.
        barrier()
    return inverse


@gluon.jit
def substitute(tile):
    """The same inverse, a step at a time in fp32."""
    layout: gl.constexpr = product_layout(CHUNK, 4)
    t, s = places(CHUNK, layout)
    inverse = gl.where(t == s, 1.0, 0.0)
    for step in tl.range(CHUNK - 1, disable_licm=True):
        column, row = (
            gl.sum(gl.where(s == step, tile.load(layout), 0.0), 1),
            gl.sum(gl.where(t == step, inverse, 0.0), 0),
        )
        inverse -= column[:, None] * row[None, :]
    return inverse


@gluon.jit
def write_inverse(T, a, slot, notes):
    t, s = places(CHUNK, product_layout(CHUNK, 4))
    kept = new_tile(gl.float32)
    kept.store(a)
    inverse = join_blocks(a)
    size = gl.sum(gl.abs(inverse))
    if not size < _HALF_MAX:  # Only a recurrence that grows without bound gets there.
        inverse = substitute(kept)
        size = gl.sum(gl.abs(inverse))
    factor, unit = fit_to_half(size, TOP_OF_HALF)
    write_note(notes + NOTE_T_UNIT, unit)
    write_work(T, gl.where(s <= t, inverse * factor, 0.0), slot)
