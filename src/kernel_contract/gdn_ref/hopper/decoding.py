"""decoding.py, in a layout where each warp has 16 whole columns of the state, so that it needs no barrier."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kernel_contract.gdn_ref.hopper.shared import LOG2_E
from kernel_contract.gdn_ref.scans import find_sequence
from kernel_contract.gdn_ref.tiles import load_row

_BAND = gl.constexpr(32)  # Rows of the state. It is held as a tuple of bands, so that 96 keys take no padding.


@gluon.jit
def over_keys(x, y):
    total = x[0] * y[0]
    for n in gl.static_range(1, len(x)):
        total += x[n] * y[n]
    return gl.sum(total, 0)[None, :]


@gluon.jit(do_not_specialize_on_alignment=["length"])  # A single token then compiles to no loop.
def hopper_decode_kernel(
    Q,
    K,
    V,
    G,
    BETA,
    INITIAL,
    OUT,
    FINAL,
    SEQUENCES,
    length,
    heads: gl.constexpr,
    scale,
    KD: gl.constexpr,
    VD: gl.constexpr,
    GD: gl.constexpr,
    NORMALISE: gl.constexpr,
    GROUP: gl.constexpr,
    KP: gl.constexpr,
    BV: gl.constexpr,
):
    layout: gl.constexpr = gl.BlockedLayout([4, 4], [8, 4], [1, gl.num_warps()], [1, 0])
    head, block = gl.program_id(0) // gl.cdiv(VD, BV), gl.program_id(0) % gl.cdiv(VD, BV)
    values = block * BV + gl.arange(0, BV, gl.SliceLayout(0, layout))[None, :]
    origin, bands, state = head.to(gl.int64) * (KD * VD), (), ()
    for first in gl.static_range(0, KD, _BAND):
        keys = first + gl.arange(0, _BAND, gl.SliceLayout(1, layout))
        bands += (keys,)
        keys = keys[:, None]
        if INITIAL is None:
            state += (gl.zeros((_BAND, BV), gl.float32, layout),)
        else:
            state += (
                gl.load(INITIAL + origin + (keys * VD + values), (keys < KD) & (values < VD), 0.0).to(gl.float32),
            )
    row, count, _ = find_sequence(head, SEQUENCES, length, heads)
    for _step in range(count):
        # The second axis comes after each load, which would otherwise take one element at a time.
        q = [load_row(Q, row // GROUP, each, KD)[:, None] for each in bands]
        k = [load_row(K, row // GROUP, each, KD)[:, None] for each in bands]
        g = [gl.load(G + row).to(gl.float32) if GD == 1 else load_row(G, row, each, GD)[:, None] for each in bands]
        v, beta = load_row(V, row, values, VD), gl.load(BETA + row).to(gl.float32)
        q_factor, k_factor = scale, 1.0
        if NORMALISE:
            q_factor, k_factor = scale * gl.rsqrt(over_keys(q, q) + 1e-6), gl.rsqrt(over_keys(k, k) + 1e-6)
        faded, written = (), ()
        for n in gl.static_range(len(bands)):
            faded += (state[n] * gl.exp2(g[n] * LOG2_E),)
        update = (v - over_keys(faded, k) * k_factor) * (beta * k_factor)
        for n in gl.static_range(len(bands)):
            written += (faded[n] + k[n] * update,)
        gl.store(OUT + row * VD + values, over_keys(written, q) * q_factor, values < VD)
        state, row = written, row + heads
    if FINAL is not None:
        for n in gl.static_range(len(bands)):
            keys = bands[n][:, None]
            gl.store(FINAL + origin + (keys * VD + values), state[n], (keys < KD) & (values < VD))
