"""Each program finds its expert from the counts, so the host never reads them. x is [m, k] and w is [experts, k, n]."""

import torch
import triton
import triton.language as tl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 128, 32


@triton.jit
def kernel(
    X,
    W,
    COUNTS,
    Y,
    experts,
    n,
    k,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    numbers = tl.arange(0, BLOCK_E)
    counts = tl.load(COUNTS + numbers, mask=numbers < experts, other=0)
    tiles = (counts + BLOCK_M - 1) // BLOCK_M
    earlier = tl.cumsum(tiles) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int64))
    if expert >= experts:
        return
    first = tl.sum(tl.where(earlier, counts, 0))
    end = first + tl.load(COUNTS + expert)
    tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))
    rows = first + tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(X + rows * k + inner[None, :], mask=(rows < end) & (inner[None, :] < k), other=0.0)
        b = tl.load(
            W + (expert * k + inner[:, None]) * n + columns, mask=(inner[:, None] < k) & (columns < n), other=0.0
        )
        total += tl.dot(a, b)
    tl.store(Y + rows * n + columns, total, mask=(rows < end) & (columns < n))


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        m, (experts, k, n) = len(x), weights.shape
        y = x.new_empty(m, n)
        operands = x.contiguous(), weights.contiguous(), counts.contiguous()
        grid = m // BLOCK_M + experts, triton.cdiv(n, BLOCK_N)  # Each expert may end in a partial tile.
        kernel[grid](
            *operands, y, experts, n, k, triton.next_power_of_2(experts), BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8
        )
        return y
