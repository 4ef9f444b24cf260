"""y[h, i] = softmax(x[h, i, :i + 1] / 8), then zeros. One program holds one row."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, Y, length, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    visible = columns <= row % length
    x = tl.load(X + row * length + columns, mask=visible, other=float("-inf")).to(tl.float32) / 8
    weights = tl.exp(x - tl.max(x))
    tl.store(Y + row * length + columns, weights / tl.sum(weights), mask=columns < length)


class ModelNew(torch.nn.Module):
    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        x = scores.contiguous()
        heads, length, _ = x.shape
        y = torch.empty_like(x)
        kernel[(heads * length,)](x, y, length, triton.next_power_of_2(length))
        return y
