"""y[t] = sum over c of weights[t, c] outputs[rows[t, c]]."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(OUTPUTS, ROWS, WEIGHTS, Y, choices, width, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in range(0, choices):
        row = tl.load(ROWS + token * choices + choice)
        weight = tl.load(WEIGHTS + token * choices + choice).to(tl.float32)
        total += weight * tl.load(OUTPUTS + row * width + columns, mask=inside).to(tl.float32)
    tl.store(Y + token * width + columns, total, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, outputs: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        (tokens, choices), width = rows.shape, outputs.shape[1]
        y = outputs.new_empty(tokens, width)
        grid = tokens, triton.cdiv(width, BLOCK)
        kernel[grid](outputs.contiguous(), rows.contiguous(), weights.contiguous(), y, choices, width, BLOCK)
        return y
