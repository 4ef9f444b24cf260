"""A matrix product of w, as [m, k = 3 inputs], with windows of x that are gathered as it goes."""

import torch
import triton
import triton.language as tl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 64, 32


@triton.jit
def kernel(X, W, Y, m, n, inputs, length, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    batch, k = tl.program_id(2).to(tl.int64), 3 * inputs
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        weight = tl.load(W + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        channel, step = inner[:, None] // 3, 2 * columns + inner[:, None] % 3 - 1
        inside = (channel < inputs) & (step >= 0) & (step < length)
        total += tl.dot(weight, tl.load(X + (batch * inputs + channel) * length + step, mask=inside, other=0.0))
    tl.store(Y + (batch * m + rows) * n + columns, total, mask=(rows < m) & (columns < n))


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        batch, inputs, length = x.shape
        m, n = len(weight), (length + 1) // 2
        y = x.new_empty(batch, m, n)
        grid = triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N), batch
        kernel[grid](
            x.contiguous(), weight.contiguous(), y, m, n, inputs, length, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8
        )
        return y
