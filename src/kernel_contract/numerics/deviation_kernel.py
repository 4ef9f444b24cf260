"""What a Deviation is made of, in one pass on the GPU. PyTorch's operators take some 25, in fp64."""

import torch
import triton
import triton.language as tl

_BLOCK, _MOST_PROGRAMS, _MOST_TABLES = 256, 16384, 512
_NEAR = tl.constexpr(32)  # Octaves, from a piece's largest down. Few elements lie below them.


@triton.jit
def _widened(x):
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x.to(tl.float64)


@triton.jit
def _count(Counts, octave):
    """All but octave 0."""
    top = tl.max(octave)
    near = (top - octave < _NEAR) & (octave > 0)
    found = tl.histogram(top - octave, _NEAR, mask=near)
    tl.atomic_add(Counts + top - tl.arange(0, _NEAR), found, mask=found > 0, sem="relaxed")
    if tl.sum(found) != tl.sum((octave > 0).to(tl.int32)):
        tl.atomic_add(Counts + octave, 1, mask=~near & (octave > 0), sem="relaxed")


@triton.jit(do_not_specialize=["count", "tile", "parts", "pieces", "tables"], do_not_specialize_on_alignment=[0, 1])
def _kernel(
    Values,
    Centre,
    Peaks,  # [pieces, 2]. A tile has `parts` pieces, each of at most BLOCK elements.
    Squares,  # [programs, 2]
    Tables,  # [tables, 2, OCTAVES]: the bits of each octave's largest error in fp32, and its count.
    count: tl.int64,
    tile: tl.int64,
    parts: tl.int64,
    pieces: tl.int64,
    tables: tl.int32,
    BLOCK: tl.constexpr,
    OCTAVES: tl.constexpr,
):
    Worst, lanes = Tables + tl.program_id(0) % tables * (2 * OCTAVES), tl.arange(0, BLOCK)
    squared_error, squared_size = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    piece = tl.program_id(0).to(tl.int64)
    while piece < pieces:
        within = piece % parts * BLOCK
        start = piece // parts * tile + within
        inside = lanes < tl.minimum(tl.minimum(tile - within, count - start), BLOCK).to(tl.int32)
        centre = _widened(tl.load(Centre + start + lanes, mask=inside, other=0))
        error = tl.abs(_widened(tl.load(Values + start + lanes, mask=inside, other=0)) - centre)
        judged = tl.abs(centre) < float("inf")
        error = tl.where(judged, tl.where(error == error, error, float("inf")), 0)
        size = tl.where(judged, tl.abs(centre), 0)
        squared_error += tl.sum(error * error)
        squared_size += tl.sum(size * size)
        tl.store(Peaks + 2 * piece, tl.max(error))
        tl.store(Peaks + 2 * piece + 1, tl.max(size))

        octave = size.to(tl.float32).to(tl.int32, bitcast=True) >> 23
        narrow = error.to(tl.float32).to(tl.int32, bitcast=True)  # Their bits are in the same order.
        # Records are rare, and a stale reading costs only a needless update.
        record = narrow > tl.load(Worst + octave)
        if tl.max(record.to(tl.int32)):
            tl.atomic_max(Worst + octave, narrow, mask=record, sem="relaxed")
        _count(Worst + OCTAVES, octave)
        piece += tl.num_programs(0)

    tl.store(Squares + 2 * tl.program_id(0), squared_error)
    tl.store(Squares + 2 * tl.program_id(0) + 1, squared_size)


def in_one_pass(values: torch.Tensor, centre: torch.Tensor, tile: int, octaves: int) -> tuple[torch.Tensor, ...]:
    """Both are flat. Gives each tile's peak and scale, the two sums of squares, and each octave's peak and count."""
    tiles, parts = triton.cdiv(len(centre), tile), triton.cdiv(tile, _BLOCK)
    peaks = centre.new_empty(tiles, parts, 2, dtype=torch.float64)
    squares = peaks.new_empty(min(tiles * parts, _MOST_PROGRAMS), 2)
    tables = peaks.new_zeros(min(len(squares), _MOST_TABLES), 2, octaves, dtype=torch.int32)
    tensors = values.contiguous(), centre.contiguous(), peaks, squares, tables
    sizes = len(centre), tile, parts, tiles * parts, len(tables)
    _kernel[(len(squares),)](*tensors, *sizes, _BLOCK, octaves, num_warps=1)
    worst, counts = tables[:, 0].amax(0).view(torch.float32), tables[:, 1].sum(0)
    return *peaks.amax(1).unbind(1), squares.sum(0), worst.double(), counts.double()
