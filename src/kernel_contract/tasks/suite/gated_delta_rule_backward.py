"""Gated DeltaNet, forward and backward, with one decay and one write strength for each head."""

import torch
from torch.utils.checkpoint import checkpoint

contract = {
    "family": "gated_recurrence",
    "level": 5,
    "split": "gold",
    "dtypes": ["float32", "bfloat16"],
    "backward": True,
    "training_step": True,
    "fused": True,
    "spread": 3,
    "domain": {"g": (None, 0), "beta": (0, 1), "key_size": (16, 128), "value_size": (16, 128)},
    "reduced": {"length": 256},
    "baseline": "kernel_contract.gdn_ref.baselines:GatedDeltaRule",
}
batch, length, heads, key_size, value_size = 4, 2048, 8, 128, 128


def recurrence(state: torch.Tensor, *tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One token after another. The state is [batch, heads, key_size, value_size]."""
    outputs = []
    for q, k, v, g, beta in zip(*(x.unbind(1) for x in tokens), strict=True):
        state = g.exp()[..., None, None] * state
        update = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state = torch.addcmul(state, k[..., None], update[..., None, :])
        outputs.append((q[..., None] * state).sum(-2))
    return torch.stack(outputs, 1), state


class Model(torch.nn.Module):
    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        state: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, *rest = (x.to(state.dtype) for x in (q, k, v, g, beta))
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        outputs = []
        # In pieces only so that the backward need not keep every state.
        for tokens in zip(*(x.split(128, 1) for x in (q * q.shape[-1] ** -0.5, k, *rest)), strict=True):
            output, state = checkpoint(recurrence, state, *tokens, use_reentrant=False, preserve_rng_state=False)
            outputs.append(output)
        return torch.cat(outputs, 1).to(v.dtype), state


def get_inputs() -> list[torch.Tensor]:
    keys, values = (batch, length, heads, key_size), (batch, length, heads, value_size)
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16) for shape in (keys, keys, values))
    # The first head remembers the whole sequence, and the last forgets within a token or two.
    pace = torch.logspace(-5, 0, heads)
    g = -pace * torch.nn.functional.softplus(torch.randn(batch, length, heads))
    beta = pace.pow(0.3) * torch.randn(batch, length, heads).sigmoid()
    return [q, k, v, g, beta.bfloat16(), torch.randn(batch, heads, key_size, value_size)]


def get_init_inputs() -> list[int]:
    return []
