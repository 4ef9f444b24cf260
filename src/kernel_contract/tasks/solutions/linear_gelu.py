"""y = gelu(x w^T + bias). x is [m, k] and w is [n, k]."""

import torch
import triton
import triton.language as tl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 128, 32


@triton.jit
def kernel(X, W, BIAS, Y, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(X + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        b = tl.load(W + columns * k + inner[:, None], mask=(inner[:, None] < k) & (columns < n), other=0.0)
        total += tl.dot(a, b)
    z = total + tl.load(BIAS + columns, mask=columns < n).to(tl.float32)
    y = z * tl.sigmoid(1.5957691216057308 * (z + 0.044715 * z * z * z))
    tl.store(Y + rows * n + columns, y, mask=(rows < m) & (columns < n))


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        (m, k), n = x.shape, len(weight)
        y = x.new_empty(m, n)
        operands = x.contiguous(), weight.contiguous(), bias.contiguous()
        kernel[triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N)](
            *operands, y, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8
        )
        return y
