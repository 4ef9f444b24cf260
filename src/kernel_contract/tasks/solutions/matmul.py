"""c = a b, da = dc b^T and db = a^T dc, all by one kernel that takes any strides."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK_M, BLOCK_N, BLOCK_K = 128, 128, 32


@triton.jit
def kernel(
    A,
    B,
    C,
    m,
    n,
    k,
    a_row_stride,
    a_column_stride,
    b_row_stride,
    b_column_stride,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    A += rows * a_row_stride
    B += columns * b_column_stride
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(A + inner[None, :] * a_column_stride, mask=(rows < m) & (inner[None, :] < k), other=0.0)
        b = tl.load(B + inner[:, None] * b_row_stride, mask=(inner[:, None] < k) & (columns < n), other=0.0)
        total += tl.dot(a, b)
    tl.store(C + rows * n + columns, total, mask=(rows < m) & (columns < n))


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    strides = a.stride(0), a.stride(1), b.stride(0), b.stride(1)
    kernel[triton.cdiv(m, BLOCK_M), triton.cdiv(n, BLOCK_N)](
        a, b, c, m, n, k, *strides, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8
    )
    return c


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(a, b)
        return product(a, b)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b = ctx.saved_tensors
        return product(dy, b.T), product(a.T, dy)


class ModelNew(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return Matmul.apply(a, b)
