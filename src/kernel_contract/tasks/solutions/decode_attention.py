"""An online softmax over blocks of keys. q is [batch, heads, D], and k and v are [batch, heads, capacity, D]."""

import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit
def kernel(Q, K, V, LENGTHS, Y, heads, capacity, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    head, features = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    length = tl.load(LENGTHS + head // heads).to(tl.int32)
    q = tl.load(Q + head * D + features).to(tl.float32)
    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    y = tl.zeros((D,), tl.float32)
    for start in range(0, length, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        at, inside = (head * capacity + keys[:, None]) * D + features, keys < length
        k = tl.load(K + at, mask=inside[:, None]).to(tl.float32)
        scores = tl.where(inside, tl.sum(k * q, 1) * scale, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores))
        shift = tl.where(highest == float("-inf"), 0.0, highest)
        weights, fade = tl.exp(scores - shift), tl.exp(peak - shift)
        v = tl.load(V + at, mask=inside[:, None], other=0.0).to(tl.float32)
        total = total * fade + tl.sum(weights)
        y = y * fade + tl.sum(weights[:, None] * v, 0)
        peak = highest
    tl.store(Y + head * D + features, y / total)


class ModelNew(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        batch, heads, capacity, size = k.shape
        y = q.new_empty(q.shape)
        operands = q.contiguous(), k.contiguous(), v.contiguous(), lengths.contiguous()
        kernel[(batch * heads,)](*operands, y, heads, capacity, size**-0.5, size, BLOCK)
        return y
