"""y[b, c, t] = silu(bias[c] + sum over j of w[c, j] x[b, c, t + j - (taps - 1)])."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(X, W, BIAS, Y, channels, length, taps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    channel = row % channels
    steps = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in range(0, taps):
        source = steps + tap - (taps - 1)
        x = tl.load(X + row * length + source, mask=(source >= 0) & (source < length), other=0.0)
        total += x.to(tl.float32) * tl.load(W + channel * taps + tap).to(tl.float32)
    z = total + tl.load(BIAS + channel).to(tl.float32)
    tl.store(Y + row * length + steps, z * tl.sigmoid(z), mask=steps < length)


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        batch, channels, length = x.shape
        y = x.new_empty(x.shape)
        operands = x.contiguous(), weight.contiguous(), bias.contiguous()
        kernel[batch * channels, triton.cdiv(length, BLOCK)](*operands, y, channels, length, weight.shape[1], BLOCK)
        return y
