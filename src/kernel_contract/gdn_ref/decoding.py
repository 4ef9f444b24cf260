"""The delta rule one token at a time, in fp32. A program carries BV columns of a head's state through a sequence."""

import torch
import triton
import triton.language as tl

from kernel_contract.gdn_ref.configs import runs_gluon
from kernel_contract.gdn_ref.geometry import Geometry
from kernel_contract.gdn_ref.hopper.decoding import hopper_decode_kernel
from kernel_contract.gdn_ref.launchers import Operands, width_of
from kernel_contract.gdn_ref.scans import find_sequence
from kernel_contract.gdn_ref.tiles import load_row

_COLUMNS = 32  # A row of the state is then one line of the cache.


@triton.jit(do_not_specialize=["length", "heads"])
def decode_kernel(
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
    heads,
    scale,
    KD: tl.constexpr,
    VD: tl.constexpr,
    GD: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUP: tl.constexpr,
    KP: tl.constexpr,
    BV: tl.constexpr,
):
    # Neighbouring programs share a head, so that they read whole rows of its state together.
    head, block = tl.program_id(0) // tl.cdiv(VD, BV), tl.program_id(0) % tl.cdiv(VD, BV)
    keys, values = tl.arange(0, KP), block * BV + tl.arange(0, BV)
    row, count, _ = find_sequence(head, SEQUENCES, length, heads)
    at = head.to(tl.int64) * (KD * VD) + (keys[:, None] * VD + values[None, :])
    inside = (keys[:, None] < KD) & (values[None, :] < VD)
    state = tl.zeros((KP, BV), tl.float32)
    if INITIAL is not None:
        state = tl.load(INITIAL + at, mask=inside, other=0.0).to(tl.float32)
    for _ in range(count):
        # Every load comes before any sum, so that they wait for memory together.
        q, k = load_row(Q, row // GROUP, keys, KD), load_row(K, row // GROUP, keys, KD)
        g = tl.load(G + row).to(tl.float32) if GD == 1 else load_row(G, row, keys, GD)[:, None]
        v, beta = load_row(V, row, values, VD), tl.load(BETA + row).to(tl.float32)
        if NORMALISE:
            q, k = q * tl.rsqrt(tl.sum(q * q) + 1e-6), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        state *= tl.exp(g)
        state += k[:, None] * ((v - tl.sum(state * k[:, None], 0)) * beta)[None, :]
        tl.store(OUT + row * VD + values, tl.sum(state * q[:, None], 0) * scale, mask=values < VD)
        row += heads
    if FINAL is not None:
        tl.store(FINAL + at, state, mask=inside)


def decode(
    x: Operands, geometry: Geometry, scale: float, normalise: bool, output_final_state: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    out = torch.empty_like(x.v)
    final = out.new_empty(geometry.state_shape, dtype=torch.float32) if output_final_state else None
    kernel, limits = decode_kernel, {}
    if runs_gluon(out.device):  # Left to itself, ptxas saves registers by putting loads off until after the sums.
        kernel, limits = hopper_decode_kernel, {"maxnreg": 128 if geometry.key_size <= 128 else 255}
    kernel[(geometry.sequences * geometry.heads * -(-geometry.value_size // _COLUMNS),)](
        *(x.q, x.k, x.v, x.g, x.b, x.initial_state, out, final),
        *(geometry.sequence_table, geometry.length, geometry.heads, scale, geometry.key_size, geometry.value_size),
        *(width_of(x.g), normalise, geometry.group, geometry.padded_keys, _COLUMNS),
        num_warps=2,
        **limits,
    )
    return out, final
