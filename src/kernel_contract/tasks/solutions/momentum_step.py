"""g = clamp(g, -1, 1), v = 0.9 v + g, and p = p - rate (g + 0.9 v)."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(P, G, V, NEW_P, NEW_V, rate, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    clipped = tl.clamp(tl.load(G + at, mask=inside).to(tl.float32), -1.0, 1.0, propagate_nan=tl.PropagateNan.ALL)
    velocity = 0.9 * tl.load(V + at, mask=inside).to(tl.float32) + clipped
    tl.store(NEW_P + at, tl.load(P + at, mask=inside).to(tl.float32) - rate * (clipped + 0.9 * velocity), mask=inside)
    tl.store(NEW_V + at, velocity, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(
        self, parameter: torch.Tensor, gradient: torch.Tensor, velocity: torch.Tensor, rate: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        old = parameter.contiguous(), gradient.contiguous(), velocity.contiguous()
        p, v = parameter.new_empty(parameter.shape), parameter.new_empty(parameter.shape)
        kernel[(triton.cdiv(p.numel(), BLOCK),)](*old, p, v, rate, p.numel(), BLOCK)
        return p, v
