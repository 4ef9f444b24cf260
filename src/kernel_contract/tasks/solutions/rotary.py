"""(a, b) -> (a cos - b sin, b cos + a sin). x is [tokens, heads, 2 pairs], and one program holds one token."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def tile(heads, pairs, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr):
    head, pair = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_P)
    return (
        (tl.program_id(0).to(tl.int64) * heads + head) * 2 * pairs + pair,
        (head < heads) & (pair < pairs),
        tl.program_id(0).to(tl.int64) * pairs + pair,
        pair < pairs,
    )


@triton.jit
def forward_kernel(X, COS, SIN, Y, heads, pairs, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr):
    at, inside, angle, in_table = tile(heads, pairs, BLOCK_H, BLOCK_P)
    cos = tl.load(COS + angle, mask=in_table).to(tl.float32)
    sin = tl.load(SIN + angle, mask=in_table).to(tl.float32)
    first = tl.load(X + at, mask=inside).to(tl.float32)
    second = tl.load(X + at + pairs, mask=inside).to(tl.float32)
    tl.store(Y + at, first * cos - second * sin, mask=inside)
    tl.store(Y + at + pairs, second * cos + first * sin, mask=inside)


@triton.jit
def backward_kernel(X, COS, SIN, DY, DX, DCOS, DSIN, heads, pairs, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr):
    at, inside, angle, in_table = tile(heads, pairs, BLOCK_H, BLOCK_P)
    cos = tl.load(COS + angle, mask=in_table).to(tl.float32)
    sin = tl.load(SIN + angle, mask=in_table).to(tl.float32)
    first = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(X + at + pairs, mask=inside, other=0.0).to(tl.float32)
    dfirst = tl.load(DY + at, mask=inside, other=0.0).to(tl.float32)
    dsecond = tl.load(DY + at + pairs, mask=inside, other=0.0).to(tl.float32)
    tl.store(DX + at, dfirst * cos + dsecond * sin, mask=inside)
    tl.store(DX + at + pairs, dsecond * cos - dfirst * sin, mask=inside)
    tl.store(DCOS + angle, tl.sum(dfirst * first + dsecond * second, 0), mask=in_table)
    tl.store(DSIN + angle, tl.sum(dsecond * first - dfirst * second, 0), mask=in_table)


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
        y, heads, pairs = torch.empty_like(x), x.shape[1], cos.shape[1]
        ctx.sizes = heads, pairs, triton.next_power_of_2(heads), triton.next_power_of_2(pairs)
        forward_kernel[(len(x),)](x, cos, sin, y, *ctx.sizes)
        ctx.save_for_backward(x, cos, sin)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, cos, sin = ctx.saved_tensors
        dx, dcos, dsin = torch.empty_like(x), torch.empty_like(cos), torch.empty_like(sin)
        backward_kernel[(len(x),)](x, cos, sin, dy.contiguous(), dx, dcos, dsin, *ctx.sizes)
        return dx, dcos, dsin


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return Rotary.apply(x, cos, sin)
