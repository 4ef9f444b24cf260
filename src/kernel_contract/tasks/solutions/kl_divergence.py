"""y = sum p (log p - log q). One pass finds both normalisers, and another sums."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def peak_and_total(X, width, BLOCK: tl.constexpr):
    """A row's maximum m and sum exp(x - m), in one pass."""
    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(X + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        highest = tl.maximum(peak, tl.max(x))
        shift = tl.where(highest == float("-inf"), 0.0, highest)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift))
        peak = highest
    return peak, total


@triton.jit
def kernel(STUDENT, TEACHER, Y, width, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * width
    q_peak, q_total = peak_and_total(STUDENT + first, width, BLOCK)
    p_peak, p_total = peak_and_total(TEACHER + first, width, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        log_q = tl.load(STUDENT + first + columns, mask=inside).to(tl.float32) - q_peak - tl.log(q_total)
        log_p = tl.load(TEACHER + first + columns, mask=inside).to(tl.float32) - p_peak - tl.log(p_total)
        total += tl.where(inside, tl.exp(log_p) * (log_p - log_q), 0.0)
    tl.store(Y + tl.program_id(0), tl.sum(total))


class ModelNew(torch.nn.Module):
    def forward(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        y = student.new_empty(len(student), dtype=torch.float32)
        kernel[(len(y),)](student.contiguous(), teacher.contiguous(), y, student.shape[1], BLOCK, num_warps=8)
        return y
