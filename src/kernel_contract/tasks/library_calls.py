"""For each built-in task, by its id, a `forward` made of PyTorch's strongest calls.

A task is absent if its reference is that call already, or if it is a chain of plain operators, which
`torch.compile` fuses.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def add_rms_norm(self: Any, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    stream = x + residual
    return functional.rms_norm(stream, weight.shape, weight, 1e-6), stream


def bias_gelu(self: Any, x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias)


def causal_attention(self: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def causal_conv1d(self: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    y = functional.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return functional.silu(y[..., : x.shape[-1]])


def cross_entropy(self: Any, logits: Tensor, targets: Tensor) -> Tensor:
    return functional.nll_loss(logits.log_softmax(-1, dtype=torch.float32), targets, reduction="none")


def decode_attention(self: Any, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    filled = torch.arange(k.shape[2], device=q.device) < lengths[:, None]
    return functional.scaled_dot_product_attention(q[:, :, None], k, v, filled[:, None, None]).squeeze(2)


def embedding(self: Any, table: Tensor, ids: Tensor) -> Tensor:
    return functional.embedding(ids, table).mul_(table.shape[1] ** 0.5)


def expert_combine(self: Any, outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(rows, outputs, mode="sum", per_sample_weights=weights)


def expert_router(self: Any, logits: Tensor) -> tuple[Tensor, ...]:
    return tuple(logits.softmax(-1).topk(2))


def gradient_norm(self: Any, gradient: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(gradient)
    return norm


def grouped_matmul(self: Any, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(x, weights, offs=counts.cumsum(0, dtype=torch.int32))


def grouped_query_attention(self: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def kl_divergence(self: Any, student: Tensor, teacher: Tensor) -> Tensor:
    log_q, log_p = (x.log_softmax(-1, dtype=torch.float32) for x in (student, teacher))
    return functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


def l2_norm(self: Any, x: Tensor) -> Tensor:
    size = x.shape[-1]
    return functional.rms_norm(x, (size,), x.new_full((size,), size**-0.5), 1e-6 / size)


def linear_gelu(self: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)  # cuBLASLt's fused epilogue.


def mean_pool(self: Any, x: Tensor, lengths: Tensor) -> Tensor:
    weights = (torch.arange(x.shape[1], device=x.device) < lengths[:, None]) / lengths[:, None]
    return (weights.to(x.dtype)[:, None] @ x).squeeze(1)


def rms_norm(self: Any, x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


@cache
def _windowed(window: int, length: int, device: torch.device) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < window)

    mask = create_block_mask(visible, None, None, length, length, device=str(device))
    attend = torch.compile(flex_attention) if device.type == "cuda" else flex_attention
    return lambda q, k, v: attend(q, k, v, block_mask=mask)


def sliding_window_attention(self: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
    return _windowed(self.window, q.shape[-2], q.device)(q, k, v)


def swiglu(self: Any, gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate).mul_(up)


def top_k(self: Any, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.topk(self.k))
