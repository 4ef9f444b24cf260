"""What a Deviation is made of, in one pass on the GPU. PyTorch's operators take some 25, in fp64."""

import torch
import triton
import triton.language as tl

_BLOCK, _MOST_PROGRAMS = 512, 8192


@triton.jit
def _widened(x):
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x.to(tl.float64)


@triton.jit(do_not_specialize=["count", "tile", "parts", "pieces"])
def _kernel(
    Values,
    Centre,
    Peaks,  # [pieces, 2]. A tile has `parts` pieces, each of at most BLOCK elements.
    Totals,  # [programs, 2 + 2 OCTAVES]: the squares, and then each octave's largest error and count.
    count: tl.int64,
    tile: tl.int64,
    parts: tl.int64,
    pieces: tl.int64,
    BLOCK: tl.constexpr,
    OCTAVES: tl.constexpr,
):
    octaves = tl.arange(0, OCTAVES)
    worst, counts = tl.zeros((OCTAVES,), tl.float32), tl.zeros((OCTAVES,), tl.int32)
    squared_error, squared_size = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for piece in range(tl.program_id(0).to(tl.int64), pieces, tl.num_programs(0)):
        within = piece % parts * BLOCK + tl.arange(0, BLOCK)
        at = piece // parts * tile + within
        inside = (within < tile) & (at < count)
        centre = _widened(tl.load(Centre + at, mask=inside, other=0))
        error = tl.abs(_widened(tl.load(Values + at, mask=inside, other=0)) - centre)
        judged = tl.abs(centre) < float("inf")
        error = tl.where(judged, tl.where(error == error, error, float("inf")), 0)
        size = tl.where(judged, tl.abs(centre), 0)
        squared_error += error * error
        squared_size += size * size
        tl.store(Peaks + 2 * piece, tl.max(error))
        tl.store(Peaks + 2 * piece + 1, tl.max(size))

        octave = tl.where(inside, size.to(tl.float32).to(tl.int32, bitcast=True) >> 23, -1)
        narrow, current = error.to(tl.float32), tl.max(octave)
        while current >= 0:
            here = octave == current
            worst = tl.maximum(worst, tl.where(octaves == current, tl.max(tl.where(here, narrow, 0)), 0))
            counts += tl.where(octaves == current, tl.sum(here.to(tl.int32)), 0)
            current = tl.max(tl.where(octave < current, octave, -1))

    Totals += tl.program_id(0) * (2 + 2 * OCTAVES)
    tl.store(Totals, tl.sum(squared_error))
    tl.store(Totals + 1, tl.sum(squared_size))
    tl.store(Totals + 2 + octaves, worst)
    tl.store(Totals + 2 + OCTAVES + octaves, counts)


def in_one_pass(values: torch.Tensor, centre: torch.Tensor, tile: int, octaves: int) -> tuple[torch.Tensor, ...]:
    """Both are flat. Gives each tile's peak and scale, the two sums of squares, and each octave's peak and count."""
    tiles, parts = triton.cdiv(len(centre), tile), triton.cdiv(tile, _BLOCK)
    peaks = centre.new_empty(tiles, parts, 2, dtype=torch.float64)
    totals = peaks.new_empty(min(tiles * parts, _MOST_PROGRAMS), 2 + 2 * octaves)
    tensors = values.contiguous(), centre.contiguous(), peaks, totals
    _kernel[(len(totals),)](*tensors, len(centre), tile, parts, tiles * parts, _BLOCK, octaves, num_warps=1)
    sums = totals.sum(0)
    return *peaks.amax(1).unbind(1), sums[:2], totals[:, 2:-octaves].amax(0), sums[-octaves:]
