"""The three updates of AdamW in one pass over memory."""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(P, G, M, V, NEW_P, NEW_M, NEW_V, rate, mean_share, variance_share, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gradient = tl.load(G + at, mask=inside)
    mean = 0.9 * tl.load(M + at, mask=inside) + 0.1 * gradient
    variance = 0.95 * tl.load(V + at, mask=inside) + 0.05 * gradient * gradient
    step = (mean / mean_share) / (tl.sqrt(variance / variance_share) + 1e-8)
    tl.store(NEW_P + at, tl.load(P + at, mask=inside) * (1 - 0.1 * rate) - rate * step, mask=inside)
    tl.store(NEW_M + at, mean, mask=inside)
    tl.store(NEW_V + at, variance, mask=inside)


class ModelNew(torch.nn.Module):
    def forward(
        self, parameter: torch.Tensor, gradient: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, rate: float
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        old = parameter.contiguous(), gradient.contiguous(), mean.contiguous(), variance.contiguous()
        p, m, v = (parameter.new_empty(parameter.shape) for _ in range(3))
        kernel[(triton.cdiv(p.numel(), BLOCK),)](*old, p, m, v, rate, 1 - 0.9**10, 1 - 0.95**10, p.numel(), BLOCK)
        return p, m, v
