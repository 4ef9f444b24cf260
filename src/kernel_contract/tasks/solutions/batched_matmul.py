"""c[i] = a[i] b[i]. a is [batch, m, k] and b is [batch, k, n]."""

import torch
import triton
import triton.language as tl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 128, 32


@triton.jit
def kernel(A, B, C, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    batch = tl.program_id(2).to(tl.int64)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(A + (batch * m + rows) * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        b = tl.load(
            B + (batch * k + inner[:, None]) * n + columns, mask=(inner[:, None] < k) & (columns < n), other=0.0
        )
        total += tl.dot(a, b)
    tl.store(C + (batch * m + rows) * n + columns, total, mask=(rows < m) & (columns < n))


class ModelNew(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        (batch, m, k), n = a.shape, b.shape[2]
        c = a.new_empty(batch, m, n)
        grid = triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N), batch
        kernel[grid](a.contiguous(), b.contiguous(), c, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8)
        return c
