"""An online softmax over blocks of keys. q is [batch, heads, length, D], and k and v have heads / group heads."""

import torch
import triton
import triton.language as tl

BLOCK_M, BLOCK_N = 64, 64


@triton.jit
def kernel(Q, K, V, Y, length, group, scale, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_M
    rows, features = first + tl.arange(0, BLOCK_M), tl.arange(0, D)
    at = (head * length + rows[:, None]) * D + features
    q = tl.load(Q + at, mask=rows[:, None] < length, other=0.0)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    y = tl.zeros((BLOCK_M, D), tl.float32)
    for start in range(0, first + BLOCK_M, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        source, inside = (head // group * length + keys[:, None]) * D + features, keys[:, None] < length
        scores = tl.dot(q, tl.load(K + source, mask=inside, other=0.0).T) * scale
        scores = tl.where(keys <= rows[:, None], scores, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(highest == float("-inf"), 0.0, highest)
        weights, fade = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total = total * fade + tl.sum(weights, 1)
        y = y * fade[:, None] + tl.dot(weights.to(q.dtype), tl.load(V + source, mask=inside, other=0.0))
        peak = highest
    tl.store(Y + at, y / total[:, None], mask=rows[:, None] < length)


class ModelNew(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, heads, length, size = q.shape
        y = torch.empty_like(q)
        grid = batch * heads, triton.cdiv(length, BLOCK_M)
        kernel[grid](q, k, v, y, length, heads // k.shape[1], size**-0.5, size, BLOCK_M, BLOCK_N)
        return y
