"""What the kernels share: where a chunk lies, and how its tiles load and multiply.

Inputs are [tokens, heads, width]. A gate's WIDTH is 0 if the member has none, and 1 if it is a scalar. Work tensors
have one zero-padded tile for each slot, which is chunk * heads + head. Heads are those of the values: each head of q
and k serves GROUP of them in a row.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

CHUNK = tl.constexpr(64)
TOP_OF_HALF = tl.constexpr(14)  # As a TARGET for `fit_to_half`, it leaves the most room below.
# Each slot has a row of fp32 notes. These are where its fields start.
NOTE_FADE = tl.constexpr(0)  # Each key's decay over the whole chunk.
NOTE_Q_FACTOR = tl.constexpr(256)  # Each step's inverse norm.
NOTE_K_FACTOR = tl.constexpr(320)
NOTE_DIAGONAL = tl.constexpr(384)  # Of dP.
NOTE_BETA = tl.constexpr(448)  # A scalar write gate.
NOTE_KS_UNIT = tl.constexpr(512)  # The power of two that an fp16 KS is counted in, 64 times over.
NOTE_SINCE_START = tl.constexpr(576)  # A scalar decay's factors.
NOTE_UNTIL_END = tl.constexpr(640)
NOTE_QS_FACTOR = tl.constexpr(704)  # Under a scalar decay: QS over q, ES over k and KS over k.
NOTE_ES_FACTOR = tl.constexpr(768)
NOTE_KS_FACTOR = tl.constexpr(832)
NOTE_TOTAL = tl.constexpr(896)  # A scalar decay's running total, in powers of two. Only hopper/ has it.
NOTE_ROOM = tl.constexpr(960)  # The log of the largest factor that the slot's values can take, 64 times over.
NOTE_T_UNIT = tl.constexpr(1024)  # As NOTE_KS_UNIT, for an fp16 T.
NOTE_SIZE = tl.constexpr(1088)
NOTE_ES_UNIT = NOTE_ES_FACTOR  # As NOTE_KS_UNIT, where hopper/ has a decay for each channel.


@triton.jit
def dot(a, b, total=None):
    """Operands of 16 bits are exact. For fp32, three TF32 products give full precision on tensor cores."""
    large: tl.constexpr = a.dtype == tl.float32 or b.shape[0] > 128 or b.shape[1] > 128
    if large and cuda_capability_geq(10):
        # Each product directly inside a loop holds its tensor memory for the whole loop, and a scan's would not fit.
        # So it goes inside a branch, which is always taken.
        product = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
        if tl.program_id(0) < tl.num_programs(0):
            product = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        product = tl.dot(a, b, total, input_precision="tf32x3")
    return product


@triton.jit
def find_chunk(slot, CHUNKS, length, heads):
    """Its first row, the rows to a token, and its tokens. CHUNKS is the table for packed sequences, or None."""
    number = slot // heads
    if CHUNKS is not None:
        first, count = tl.load(CHUNKS + 2 * number), tl.load(CHUNKS + 2 * number + 1)
    else:
        per_sequence = tl.cdiv(length, CHUNK)
        step = number % per_sequence * CHUNK
        first, count = number // per_sequence * length + step, tl.minimum(length - step, CHUNK)
    return first.to(tl.int64) * heads + slot % heads, heads, count


@triton.jit
def of_keys(chunk, GROUP: tl.constexpr):
    """The same chunk, among the heads of q and k."""
    origin, heads, count = chunk
    return chunk if GROUP == 1 else (origin // GROUP, heads // GROUP, count)


@triton.jit
def work_tile(X, slot, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    return X + slot.to(tl.int64) * (HEIGHT * WIDTH) + (rows[:, None] * WIDTH + columns[None, :])


@triton.jit
def pair_tile(X, slot):
    return work_tile(X, slot, tl.arange(0, CHUNK), tl.arange(0, CHUNK), CHUNK, CHUNK)


@triton.jit
def notes_of(NOTES, slot):
    return NOTES + slot.to(tl.int64) * NOTE_SIZE


@triton.jit
def input_steps(X, chunk):
    """The addresses and mask of a scalar for each step."""
    origin, heads, count = chunk
    return X + origin + tl.arange(0, CHUNK) * heads, tl.arange(0, CHUNK) < count


@triton.jit
def input_tile(X, chunk, columns, WIDTH: tl.constexpr):
    origin, heads, count = chunk
    steps, stride = tl.arange(0, CHUNK)[:, None], tl.maximum(heads * WIDTH, WIDTH)  # configs.py says why.
    inside = (steps < count) & (columns[None, :] < WIDTH)
    return X + origin * WIDTH + (steps * stride + columns[None, :]), inside


@triton.jit
def load_steps(X, chunk):
    at, inside = input_steps(X, chunk)
    return tl.load(at, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def store_steps(X, values, chunk):
    at, inside = input_steps(X, chunk)
    tl.store(at, values, mask=inside)


@triton.jit
def load_row(X, row, columns, WIDTH: tl.constexpr):
    return tl.load(X + row * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def load_input(X, chunk, columns, WIDTH: tl.constexpr):
    """[CHUNK, columns], or [CHUNK, 1] for a scalar gate."""
    if WIDTH == 1:
        x = load_steps(X, chunk)[:, None]
    else:
        at, inside = input_tile(X, chunk, columns, WIDTH)
        x = tl.load(at, mask=inside, other=0.0)
    return x


@triton.jit
def store_input(X, values, chunk, columns, WIDTH: tl.constexpr):
    at, inside = input_tile(X, chunk, columns, WIDTH)
    tl.store(at, values, mask=inside)


@triton.jit
def load_unit(X, factors, chunk, columns, WIDTH: tl.constexpr, NORMALISE: tl.constexpr):
    """Queries or keys in fp32. Unit length is applied as they load, so it is never rounded."""
    x = load_input(X, chunk, columns, WIDTH).to(tl.float32)
    if NORMALISE:
        x *= tl.load(factors + tl.arange(0, CHUNK))[:, None]
    return x


@triton.jit
def fit_to_half(largest, TARGET: tl.constexpr):
    """The power of two that brings `largest` to about 2^TARGET, and its inverse. Both are normal numbers."""
    exponent = tl.minimum(tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - TARGET, 1), 253)
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)
