"""Normalisation of queries and keys: y = r x with r = (sum x^2 + 1e-6)^-1/2, and dx = r (dy - y sum(y dy)).

Only r is stored. The other kernels apply it as they load, so y is never rounded.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.tiles import CHUNK, load_input, load_unit, store_input, token_rows


@triton.jit(do_not_specialize=["all_rows"])
def inverse_norm_kernel(X, NORMS, all_rows, KD: tl.constexpr, KP: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * CHUNK
    rows, live = token_rows(first, all_rows - first, 0, 1)
    x = load_input(X, rows, live, tl.arange(0, KP), KD).to(tl.float32)
    tl.store(NORMS + rows, tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None], mask=live)


@triton.jit(do_not_specialize=["all_rows"])
def unit_gradient_kernel(X, NORMS, DX, all_rows, KD: tl.constexpr, KP: tl.constexpr):
    """Turns dy into dx, in place."""
    first, columns = tl.program_id(0).to(tl.int64) * CHUNK, tl.arange(0, KP)
    rows, live = token_rows(first, all_rows - first, 0, 1)
    y = load_unit(X, NORMS, rows, live, columns, KD)
    dy = load_input(DX, rows, live, columns, KD).to(tl.float32)
    dx = (dy - y * tl.sum(y * dy, 1)[:, None]) * tl.load(NORMS + rows, mask=live, other=0.0)
    store_input(DX, dx, rows, live, columns, KD)
