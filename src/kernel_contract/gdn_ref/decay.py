"""A chunk's decay factors, exact under any decay from 0 to -inf.

The decay from step s to a later step t is split at the middle of the smallest aligned block that holds both. Pairs
whose highest differing bit is `level` share that border, so each level is one matrix product, with no factor above 1.
Where no step of a level decays to its border by more than the slot has room for, dividing by the same factors serves
all the lower levels too. Most chunks are thus done at the top level.
"""

import triton
import triton.language as tl

from kernel_contract.gdn_ref.tiles import CHUNK, NOTE_ROOM, load_input, load_steps

TOP_LEVEL = tl.constexpr(5)
# exp(76) leaves 2^16 of fp32's range, for sums and for values below a tile's largest.
FULL_ROOM = tl.constexpr(76.0)
MOST_ROOM = tl.constexpr(50.0)  # The error of exp grows with its argument. In fp32 that shows sooner.


@triton.jit
def floored(g):
    """Below -104, exp is 0 in any case."""
    return tl.where(g < -104, -104.0, g)


@triton.jit
def load_decay(G, chunk, columns, WIDTH: tl.constexpr, dtype: tl.constexpr):
    """g in fp32, and as two parts of 11 bits that tensor cores can sum. `dtype` is that of the other products."""
    g = floored(load_input(G, chunk, columns, WIDTH).to(tl.float32))
    high = g.to(tl.float16)
    low = g - high.to(tl.float32)
    carrier: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    return g, (high.to(carrier), low.to(carrier))


@triton.jit
def sum_over(span, parts):
    """The sum of g[j] where span[t, j]. A difference of running totals would lose a small g after a large one."""
    ones = span.to(parts[0].dtype)
    return tl.dot(ones, parts[0], tl.dot(ones, parts[1], input_precision="tf32"), input_precision="tf32")


@triton.jit
def decay_to_edges(parts):
    """From before the chunk through each step, and from after each step to the chunk's end."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.exp(sum_over(j <= t, parts)), tl.exp(sum_over(j > t, parts))


@triton.jit
def room_taken(largest):
    return tl.where(largest == 0, 0.0, tl.abs(tl.log(tl.abs(largest))))


@triton.jit
def load_room(notes, dtype: tl.constexpr):
    return tl.minimum(tl.load(notes + NOTE_ROOM), 10.0 if dtype == tl.float32 else MOST_ROOM)


@triton.jit
def split_at(level, parts, room):
    """Each step's factor as the later and as the earlier of a pair, and the next level to do, or -1."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    border = ((t >> level) | 1) << level
    after, total = t >= border, sum_over((j >= border) == (j <= t), parts)
    closes = tl.min(total) >= -room
    near, far = tl.exp(total), tl.where(closes, tl.exp(-total), 0.0)
    return tl.where(after, near, far), tl.where(after, far, near), tl.where(closes, -1, level - 1)


@triton.jit
def pairs_within(level):
    """[t, s], which means nothing unless s < t."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return s >= t >> (level + 1) << (level + 1)


@triton.jit
def scalar_totals(G, chunk):
    """A scalar decay's running and whole totals, each in two parts. The coarse ones are exact in fp32."""
    g = floored(load_steps(G, chunk))
    coarse = tl.floor(g * 1024 + 0.5) * (1 / 1024)
    fine = g - coarse
    return tl.cumsum(coarse, 0), tl.cumsum(fine, 0), tl.sum(coarse, 0), tl.sum(fine, 0)


@triton.jit
def scalar_decay_to_edges(G, chunk):
    """As decay_to_edges, but [CHUNK], and the decay over the whole chunk."""
    coarse, fine, all_coarse, all_fine = scalar_totals(G, chunk)
    until_end = tl.exp((all_coarse - coarse) + (all_fine - fine))
    return tl.exp(coarse + fine), until_end, tl.exp(all_coarse + all_fine)


@triton.jit
def scalar_decay_of_pairs(G, chunk):
    """[t, s], which means nothing above the diagonal."""
    coarse, fine, _, _ = scalar_totals(G, chunk)
    return tl.exp((coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :]))
