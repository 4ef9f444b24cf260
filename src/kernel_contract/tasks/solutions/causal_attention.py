"""Flash attention on [batch, heads, length, D].

With p = softmax(s) and s = scale q k^T: dv = p^T dy, ds = p (dy v^T - sum(y dy)), dq = scale ds k and
dk = scale ds^T q. Queries and keys each get a kernel of their own, so that nothing is added atomically.
"""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK_M, BLOCK_N = 64, 64


@triton.jit
def forward_kernel(Q, K, V, Y, LSE, length, scale, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_M
    rows, features = first + tl.arange(0, BLOCK_M), tl.arange(0, D)
    at = (head * length + rows[:, None]) * D + features
    q = tl.load(Q + at, mask=rows[:, None] < length, other=0.0)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    y = tl.zeros((BLOCK_M, D), tl.float32)
    for start in range(0, first + BLOCK_M, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        source, inside = (head * length + keys[:, None]) * D + features, keys[:, None] < length
        scores = tl.dot(q, tl.load(K + source, mask=inside, other=0.0).T) * scale
        scores = tl.where(keys <= rows[:, None], scores, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(highest == float("-inf"), 0.0, highest)
        weights, fade = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total = total * fade + tl.sum(weights, 1)
        y = y * fade[:, None] + tl.dot(weights.to(q.dtype), tl.load(V + source, mask=inside, other=0.0))
        peak = highest
    tl.store(Y + at, y / total[:, None], mask=rows[:, None] < length)
    tl.store(LSE + head * length + rows, peak + tl.log(total), mask=rows < length)


@triton.jit
def query_backward_kernel(
    Q, K, V, DY, LSE, DELTA, Y, DQ, length, scale, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_M
    rows, features = first + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, D)
    at, real = (head * length + rows) * D + features, rows < length
    q, dy = tl.load(Q + at, mask=real, other=0.0), tl.load(DY + at, mask=real, other=0.0)
    lse = tl.load(LSE + head * length + rows, mask=real, other=0.0)
    delta = tl.sum(tl.load(Y + at, mask=real, other=0.0).to(tl.float32) * dy.to(tl.float32), 1)[:, None]
    tl.store(DELTA + head * length + rows, delta, mask=real)
    dq = tl.zeros((BLOCK_M, D), tl.float32)
    for start in range(0, first + BLOCK_M, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        source, inside = (head * length + keys[:, None]) * D + features, keys[:, None] < length
        k, v = tl.load(K + source, mask=inside, other=0.0), tl.load(V + source, mask=inside, other=0.0)
        p = tl.where(keys <= rows, tl.exp(tl.dot(q, k.T) * scale - lse), 0.0)
        dq += tl.dot((p * (tl.dot(dy, v.T) - delta)).to(k.dtype), k)
    tl.store(DQ + at, dq * scale, mask=real)


@triton.jit
def key_backward_kernel(
    Q, K, V, DY, LSE, DELTA, DK, DV, length, scale, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N
    keys, features = first + tl.arange(0, BLOCK_N)[:, None], tl.arange(0, D)
    at, real = (head * length + keys) * D + features, keys < length
    k, v = tl.load(K + at, mask=real, other=0.0), tl.load(V + at, mask=real, other=0.0)
    dk = tl.zeros((BLOCK_N, D), tl.float32)
    dv = tl.zeros((BLOCK_N, D), tl.float32)
    for start in range(first, length, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        source, inside = (head * length + rows[:, None]) * D + features, rows < length
        q = tl.load(Q + source, mask=inside[:, None], other=0.0)
        dy = tl.load(DY + source, mask=inside[:, None], other=0.0)
        lse = tl.load(LSE + head * length + rows, mask=inside, other=0.0)
        delta = tl.load(DELTA + head * length + rows, mask=inside, other=0.0)
        p = tl.where(keys <= rows, tl.exp(tl.dot(k, q.T) * scale - lse), 0.0)
        dv += tl.dot(p.to(q.dtype), dy)
        dk += tl.dot((p * (tl.dot(v, dy.T) - delta)).to(q.dtype), q)
    tl.store(DK + at, dk * scale, mask=real)
    tl.store(DV + at, dv, mask=real)


class CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, heads, length, size = q.shape
        y, lse = torch.empty_like(q), q.new_empty(batch, heads, length, dtype=torch.float32)
        grid = batch * heads, triton.cdiv(length, BLOCK_M)
        forward_kernel[grid](q, k, v, y, lse, length, size**-0.5, size, BLOCK_M, BLOCK_N)
        ctx.save_for_backward(q, k, v, y, lse)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, y, lse = ctx.saved_tensors
        batch, heads, length, size = q.shape
        dy = dy.contiguous()
        given = q, k, v, dy, lse, torch.empty_like(lse)
        sizes = length, size**-0.5, size, BLOCK_M, BLOCK_N
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        query_backward_kernel[batch * heads, triton.cdiv(length, BLOCK_M)](*given, y, dq, *sizes)
        key_backward_kernel[batch * heads, triton.cdiv(length, BLOCK_N)](*given, dk, dv, *sizes)
        return dq, dk, dv


class ModelNew(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return CausalAttention.apply(q, k, v)
