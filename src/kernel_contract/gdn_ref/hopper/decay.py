"""decay.py, with sums in powers of two. Two bf16 parts hold enough of g for results in bf16."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from kernel_contract.gdn_ref.decay import floored
from kernel_contract.gdn_ref.hopper.shared import (
    LOG2_E,
    TILE,
    leading_bits,
    memory_layout,
    places,
    product_layout,
    start_product,
)
from kernel_contract.gdn_ref.tiles import CHUNK


@gluon.jit
def in_powers_of_two(g):
    return floored(g) * LOG2_E


@gluon.jit
def store_up_to(tile, OFFSET: gl.constexpr):
    """The steps up to each one, or to the one before it."""
    t, j = places(CHUNK, memory_layout(CHUNK, gl.bfloat16, gl.num_warps()))
    tile.store(gl.where(j <= t + OFFSET, 1.0, 0.0).to(gl.bfloat16))


@gluon.jit
def store_parts(tiles, x, COUNT: gl.constexpr):
    """As bf16 tiles whose sum it is. Two hold 17 bits, and three all 24."""
    for n in gl.static_range(COUNT - 1):
        tiles[n].store(leading_bits(x).to(gl.bfloat16))
        x -= leading_bits(x)
    tiles[COUNT - 1].store(x.to(gl.bfloat16))


@gluon.jit
def start_sum(span, parts, COUNT: gl.constexpr):
    total = None
    for n in gl.static_range(COUNT):
        total = start_product(span, parts[COUNT - 1 - n], total)
    return total


@gluon.jit
def store_span(tile, level):
    """The steps between each one and its border. See decay.py."""
    t, j = places(CHUNK, memory_layout(CHUNK, gl.bfloat16, gl.num_warps()))
    tile.store(gl.where((j >= ((t >> level) | 1) << level) == (j <= t), 1.0, 0.0).to(gl.bfloat16))


@gluon.jit
def factors_at(level, total, room):
    """As `split_at`, from the sums over that level's spans. Those and the room are in powers of 2."""
    after = (places(TILE, product_layout(TILE, gl.num_warps()))[0] >> level) & 1 == 1
    closes = gl.min(total + room) >= 0
    near, far = gl.exp2(total), gl.where(closes, gl.exp2(-total), 0.0)
    return gl.where(after, near, far), gl.where(after, far, near), gl.where(closes, -1, level - 1)


@gluon.jit
def summed(span, parts):
    return warpgroup_mma_wait(0, (start_sum(span, parts, 2),))
