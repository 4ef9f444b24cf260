"""(a, b) -> (a cos - b sin, b cos + a sin) on neighbours. x is [tokens, heads, 2 pairs]."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, POSITIONS, ANGLES, Y, heads, pairs, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_P)
    angle = tl.load(ANGLES + tl.load(POSITIONS + token) * pairs + pair, mask=pair < pairs)
    cos, sin = tl.cos(angle), tl.sin(angle)
    columns = tl.arange(0, 2 * BLOCK_P)
    at, inside = (token * heads + head) * 2 * pairs + columns, (head < heads) & (columns < 2 * pairs)
    even, odd = tl.split(tl.load(X + at, mask=inside).to(tl.float32).reshape(BLOCK_H, BLOCK_P, 2))
    tl.store(Y + at, tl.interleave(even * cos - odd * sin, odd * cos + even * sin), mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, positions: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y, heads, pairs = torch.empty_like(x), x.shape[1], angles.shape[1]
        blocks = triton.next_power_of_2(heads), triton.next_power_of_2(pairs)
        kernel[(len(x),)](x, positions.contiguous(), angles.contiguous(), y, heads, pairs, *blocks)
        return y
