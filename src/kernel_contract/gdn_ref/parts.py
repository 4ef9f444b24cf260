"""Cut long sequences into parts that are scanned side by side, so that few heads fill the GPU. No history is dropped.

A part takes the state before it to M S + L. One scan finds both, as the columns of [L | M]: it starts from [0 | I], and
the added columns are written no values. `join_kernel` then goes through the parts in order, and finds the state before
each. In reverse the gradient goes to M^T dS + dL, with the forward's M.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.tiles import dot

JOINED_COLUMNS = tl.constexpr(16)  # Of a state, in one program.


@triton.jit(do_not_specialize=["parts", "heads"])
def join_kernel(
    MAPS,
    OWN,
    STARTS,
    FIRST,
    LAST,
    parts,
    heads,
    KD: tl.constexpr,
    VD: tl.constexpr,
    KP: tl.constexpr,
    VP: tl.constexpr,
    REVERSE: tl.constexpr,
):
    """MAPS has M, OWN has L, and STARTS gets the first states. All are [sequences, parts, heads, KD, VP + KP]."""
    program, rows, columns = tl.program_id(0), tl.arange(0, KP)[:, None], tl.arange(0, KP)[None, :]
    values = tl.program_id(1) * JOINED_COLUMNS + tl.arange(0, JOINED_COLUMNS)[None, :]
    at_ends, inside = program.to(tl.int64) * (KD * VD) + (rows * VD + values), (rows < KD) & (values < VD)
    state = tl.zeros((KP, JOINED_COLUMNS), tl.float32)
    if FIRST is not None:
        state += tl.load(FIRST + at_ends, mask=inside, other=0.0).to(tl.float32)
    for done in range(parts):
        number = (program // heads * parts + (parts - 1 - done if REVERSE else done)) * heads + program % heads
        at = number.to(tl.int64) * (KD * (VP + KP)) + rows * (VP + KP)
        step = tl.load(MAPS + at + VP + columns, mask=rows < KD, other=0.0)
        own = tl.load(OWN + at + values, mask=rows < KD, other=0.0)
        tl.store(STARTS + at + values, state, mask=rows < KD)
        state = dot(tl.trans(step) if REVERSE else step, state) + own
    if LAST is not None:
        tl.store(LAST + at_ends, state, mask=inside)
