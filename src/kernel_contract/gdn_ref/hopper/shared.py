"""Tiles in shared memory: their layouts, the copies that fill them, and their products.

Copies are committed in groups, which land in order. A load from global memory would queue behind them all, so even a
vector is copied ahead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from kernel_contract.gdn_ref.tiles import CHUNK, notes_of

TILE = gl.constexpr(64)  # Columns of keys or values. In bf16 they fill one swizzle of 128 bytes.
LOG2_E = gl.constexpr(1.4426950408889634)
# The second names are those of Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def product_layout(width, warps, bits=16):
    """Each group of four warps has every row, and a share of the columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, width // (warps // 4), 256 // bits])


@gluon.constexpr_function
def memory_layout(width, dtype, warps):
    """Each thread has 16 bytes of a row."""
    run = 128 // dtype.primitive_bitwidth
    return gl.BlockedLayout([1, run], [32 * run // width, width // run], [warps, 1], [1, 0])


@gluon.constexpr_function
def line_layout(warps):
    """Each warp has a whole vector."""
    return gl.BlockedLayout([2], [32], [warps], [0])


@gluon.jit
def plus(a, b):
    return a + b


@gluon.jit
def leading_bits(x):
    """Those that bf16 holds. This is far quicker than to round and convert back."""
    return (x.to(gl.int32, bitcast=True) & -65536).to(gl.float32, bitcast=True)


@gluon.jit
def new_tiles(COUNT: gl.constexpr, WIDTH: gl.constexpr = TILE, dtype: gl.constexpr = gl.bfloat16):
    layout: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(dtype, [COUNT, CHUNK, WIDTH], layout)


@gluon.jit
def new_tile(dtype: gl.constexpr = gl.bfloat16):
    """The compiler puts a barrier between any two writes to one allocation, so each tile or ring has its own."""
    return new_tiles(1, TILE, dtype).index(0)


@gluon.jit
def new_notes(FIELDS: gl.constexpr, COUNT: gl.constexpr, SIZE: gl.constexpr = CHUNK):
    """A ring of COUNT vectors for each field."""
    rings = ()
    for _ in gl.static_range(FIELDS):
        rings += (gl.allocate_shared_memory(gl.float32, [COUNT, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return rings


@gluon.jit
def at_stage(rings, stage):
    return [ring.index(stage) for ring in rings]


@gluon.jit
def places(WIDTH: gl.constexpr, layout: gl.constexpr):
    """Each element's row and column."""
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, layout))[:, None]
    return rows, gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def by_row(vector, layout: gl.constexpr):
    return vector.load(gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def by_column(vector, layout: gl.constexpr):
    return vector.load(gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def afresh(number):
    """The compiler would hold offsets that it has seen before, and spill them. A spill waits behind every copy."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], gl.int32, is_pure=False, pack=1)


@gluon.jit
def token_places(X, chunk, first, SIZE: gl.constexpr, WIDTH: gl.constexpr, layout: gl.constexpr):
    """The addresses and mask of SIZE columns of an input, from `first`."""
    origin, heads, count = chunk
    steps, columns = places(SIZE, layout)
    inside = (steps < count) & (first + columns < WIDTH)
    return X + (origin * WIDTH + first) + (steps * afresh(heads) * WIDTH + columns), inside


@gluon.jit
def work_places(X, slot, row, column, SIZE: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    rows, columns = places(SIZE, memory_layout(SIZE, X.dtype.element_ty, gl.num_warps()))
    return X + ((slot.to(gl.int64) * HEIGHT + row) * WIDTH + column) + (rows * WIDTH + columns)


@gluon.jit
def fetch_tokens(tile, X, chunk, first, WIDTH: gl.constexpr):
    """What lies past the chunk's end or the head's width becomes 0."""
    layout: gl.constexpr = memory_layout(tile.shape[1], tile.dtype, gl.num_warps())
    at, inside = token_places(X, chunk, first, tile.shape[1], WIDTH, layout)
    start_copy(tile, at, inside)


@gluon.jit
def fetch_work(tile, X, slot, row=0, column=0, HEIGHT: gl.constexpr = CHUNK, WIDTH: gl.constexpr = CHUNK):
    start_copy(tile, work_places(X, slot, row, column, tile.shape[1], HEIGHT, WIDTH))


@gluon.jit
def fetch_note(vector, NOTES, slot, field):
    steps = gl.arange(0, vector.shape[0], gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    start_copy(vector, notes_of(NOTES, slot) + field + steps)


@gluon.jit
def write_tokens(X, values, chunk, first, WIDTH: gl.constexpr):
    layout: gl.constexpr = values.type.layout
    at, inside = token_places(X, chunk, first, values.shape[1], WIDTH, layout)
    gl.store(at, values.to(X.dtype.element_ty), inside)


@gluon.jit
def in_rows(tile):
    """A product in bf16 goes to memory by way of a tile, since its own layout would store half of each sector."""
    return tile.load(memory_layout(tile.shape[1], tile.dtype, gl.num_warps()))


@gluon.jit
def write_work(X, values, slot, column=0, WIDTH: gl.constexpr = CHUNK):
    tile = new_tile(X.dtype.element_ty)
    tile.store(values.to(X.dtype.element_ty))
    gl.store(work_places(X, slot, 0, column, TILE, CHUNK, WIDTH), in_rows(tile))


@gluon.jit
def write_result(X, values, tile, chunk, first, KD: gl.constexpr):
    if X.dtype.element_ty == gl.bfloat16:
        tile.store(values.to(gl.bfloat16))
        write_tokens(X, in_rows(tile), chunk, first, KD)
    else:
        write_tokens(X, values, chunk, first, KD)


@gluon.jit
def read_steps(X, chunk):
    origin, heads, count = chunk
    steps = gl.arange(0, CHUNK, line_layout(gl.num_warps()))
    return gl.load(X + origin + steps * heads, steps < count, 0.0).to(gl.float32)


@gluon.jit
def write_note(field, values):
    gl.store(field + gl.arange(0, CHUNK, line_layout(gl.num_warps())), values)


@gluon.jit
def await_copies(LATER: gl.constexpr):
    """Those of every thread, but for the LATER last groups."""
    async_copy.wait_group(LATER)
    barrier()


@gluon.jit
def publish():
    """Let the tensor cores read what any thread has stored."""
    fence_async_shared()
    barrier()


@gluon.jit
def flipped(tile):
    return tile.permute((1, 0))


@gluon.jit
def start_product(a, b, total=None):
    """Its result comes from `warpgroup_mma_wait`. `a` is a tile, or a result that is still in registers."""
    width: gl.constexpr = b.shape[1]
    layout: gl.constexpr = product_layout(width, gl.num_warps(), b.dtype.primitive_bitwidth)
    left = gl.convert_layout(a.to(b.dtype), gl.DotOperandLayout(0, layout, 2)) if isinstance(a, gl.tensor) else a
    if total is None:
        return warpgroup_mma(left, b, gl.zeros((CHUNK, width), gl.float32, layout), use_acc=False, is_async=True)
    else:
        return warpgroup_mma(left, b, total, is_async=True)


@gluon.jit
def product(a, b):
    """Awaited at once. Two fp32 tiles are cut to TF32."""
    width: gl.constexpr = b.shape[1]
    return gl.convert_layout(warpgroup_mma_wait(0, (start_product(a, b),)), product_layout(width, gl.num_warps()))
