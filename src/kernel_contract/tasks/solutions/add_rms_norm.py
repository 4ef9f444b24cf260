"""s = x + residual, and y = s w (mean s^2 + eps)^-1/2. One program holds one row."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, RESIDUAL, W, Y, STREAM, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    stream = tl.load(X + at, mask=inside, other=0.0).to(tl.float32)
    stream += tl.load(RESIDUAL + at, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(W + columns, mask=inside).to(tl.float32)
    tl.store(STREAM + at, stream, mask=inside)
    tl.store(Y + at, stream * tl.rsqrt(tl.sum(stream * stream) / width + 1e-6) * weight, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x, residual, weight = x.contiguous(), residual.contiguous(), weight.contiguous()
        y, stream, width = torch.empty_like(x), torch.empty_like(x), len(weight)
        kernel[(len(x),)](x, residual, weight, y, stream, width, triton.next_power_of_2(width), num_warps=8)
        return y, stream
