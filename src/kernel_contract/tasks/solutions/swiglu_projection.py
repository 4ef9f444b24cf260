"""y = silu(x g^T) (x u^T), reading x once. x is [m, k], and g and u are [n, k]."""

import torch
import triton
import triton.language as tl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 64, 32


@triton.jit
def kernel(X, GATE, UP, Y, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.load(X + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        at, inside = columns * k + inner[:, None], (inner[:, None] < k) & (columns < n)
        gate += tl.dot(x, tl.load(GATE + at, mask=inside, other=0.0))
        up += tl.dot(x, tl.load(UP + at, mask=inside, other=0.0))
    tl.store(Y + rows * n + columns, gate * tl.sigmoid(gate) * up, mask=(rows < m) & (columns < n))


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor) -> torch.Tensor:
        (m, k), n = x.shape, len(up_weight)
        y = x.new_empty(m, n)
        operands = x.contiguous(), gate_weight.contiguous(), up_weight.contiguous()
        kernel[triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N)](
            *operands, y, m, n, k, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8
        )
        return y
