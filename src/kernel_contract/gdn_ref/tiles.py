"""What the kernels share: where a chunk lies, how its tiles load, and its decay factors.

Inputs are [tokens, heads, width]. A gate's WIDTH is 0 if the member has none, and 1 if it is a scalar. Work tensors
have one zero-padded tile for each slot, which is chunk * heads + head.

No factor is ever above 1, so no decay is too steep. The decay from step s to a later step t is split at the border
of the smallest aligned block that holds both. Pairs whose highest differing bit is `level` share their borders, so
each of the six levels is one matrix product.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
LEVELS = tl.constexpr(6)


@triton.jit
def dot(a, b):
    """Operands of 16 bits are exact. For fp32, three TF32 products give full precision on tensor cores."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def token_rows(first, count, head, heads):
    """A chunk's rows in an input, and which of them exist. Both are [CHUNK, 1]."""
    steps = tl.arange(0, CHUNK)[:, None]
    return (first + steps).to(tl.int64) * heads + head, steps < count


@triton.jit
def find_chunk(slot, CHUNKS, length, heads):
    """The first token and the number of tokens. CHUNKS is their table for packed sequences, and otherwise None."""
    chunk = slot // heads
    if CHUNKS is not None:
        first, count = tl.load(CHUNKS + 2 * chunk), tl.load(CHUNKS + 2 * chunk + 1)
    else:
        per_sequence = tl.cdiv(length, CHUNK)
        step = chunk % per_sequence * CHUNK
        first, count = chunk // per_sequence * length + step, tl.minimum(length - step, CHUNK)
    return first, count


@triton.jit
def work_tile(slot, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    return slot.to(tl.int64) * (HEIGHT * WIDTH) + (rows[:, None] * WIDTH + columns[None, :])


@triton.jit
def load_input(X, rows, live, columns, WIDTH: tl.constexpr):
    if WIDTH == 1:
        x = tl.broadcast_to(tl.load(X + rows, mask=live, other=0.0), (CHUNK, columns.shape[0]))
    else:
        x = tl.load(X + rows * WIDTH + columns[None, :], mask=live & (columns[None, :] < WIDTH), other=0.0)
    return x


@triton.jit
def store_input(X, values, rows, live, columns, WIDTH: tl.constexpr):
    tl.store(X + rows * WIDTH + columns[None, :], values, mask=live & (columns[None, :] < WIDTH))


@triton.jit
def load_unit(X, INVERSE_NORMS, rows, live, columns, WIDTH: tl.constexpr):
    """Queries or keys in fp32, at unit length unless INVERSE_NORMS is None."""
    x = load_input(X, rows, live, columns, WIDTH).to(tl.float32)
    if INVERSE_NORMS is not None:
        x *= tl.load(INVERSE_NORMS + rows, mask=live, other=0.0)
    return x


@triton.jit
def load_decay(G, rows, live, columns, WIDTH: tl.constexpr):
    """g in fp32, and as two fp16 parts that tensor cores can sum. Below -104, exp is 0 in any case."""
    if WIDTH == 0:
        g = tl.zeros((CHUNK, columns.shape[0]), tl.float32)
    else:
        g = load_input(G, rows, live, columns, WIDTH).to(tl.float32)
        g = tl.where(g < -104, -104.0, g)
    high = g.to(tl.float16)
    return g, high, (g - high.to(tl.float32)).to(tl.float16)


@triton.jit
def decay_over(span, high, low):
    """exp(sum of g[j] where span[t, j]). A difference of running totals would lose a small g after a large one."""
    ones = span.to(tl.float16)
    return tl.exp(tl.dot(ones, high, tl.dot(ones, low)))


@triton.jit
def decay_to_edges(high, low):
    """From before the chunk through each step, and from after each step to the chunk's end."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return decay_over(j <= t, high, low), decay_over(j > t, high, low)


@triton.jit
def split_at(level, high, low):
    """Which steps come after their border, each step's decay to or from it, and the pairs that it separates."""
    t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    after, apart = ((t >> level) & 1) == 1, (t ^ j) >> level
    return after, decay_over((apart == 0) & (after == (j <= t)), high, low), apart == 1
