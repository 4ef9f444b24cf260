"""Inputs for each member, and the gold task's token-by-token recurrence as their fp64 oracle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from kernel_contract import gdn_ref
from kernel_contract.tasks.suite.gdn2_backward import recurrence

Tensors = dict[str, torch.Tensor]
_PIECE = 12  # Tokens.
# Each gate's last dimension: K, V, or none.
GATES = {
    "gdn2": {"g": "K", "b": "K", "w": "V"},
    "kda": {"g": "K", "beta": ""},
    "gated_delta_rule": {"g": "", "beta": ""},
    "gla": {"g": "K"},
    "ssd": {"g": ""},
    "linear_attention": {},
}
DECAYS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": torch.zeros_like,
    "weak": lambda x: torch.nn.functional.logsigmoid(x) / 64,
    "strong": torch.nn.functional.logsigmoid,
    "steep": lambda x: -8 - 4 * x.abs(),
    # From faint to very steep along the last dimension, so that every level of splitting is reached.
    "mixed": lambda x: -x.abs() * torch.logspace(-3, 1.3, x.shape[-1], device=x.device),
    "resets": lambda x: torch.where(x > 1.8, -torch.inf, torch.where(x < -1.8, -3e4, -1e-3)),
}


@dataclass(frozen=True)
class Case:
    member: str
    dtype: str = "bfloat16"
    shape: tuple[int, ...] = (2, 256, 2, 128, 128)  # B, T, H, K, V
    decay: str = "weak"
    normalise: bool = False
    states: bool = True
    borders: tuple[int, ...] | None = None
    scale: float | None = None
    group: int = 1  # H counts the values' heads, and this many share a head of q and k.
    most_beta: float = 1.0
    key_length: float = 1.0  # Unless they are normalised. With long keys the state grows without bound.
    gate_dtype: str | None = None  # Otherwise the decay is fp32, and the others are as the inputs.

    def draw(self, device: str) -> tuple[Tensors, list[torch.Tensor]]:
        """The inputs, and the gradients of the results."""
        torch.manual_seed(0)
        dtype, (*tokens, keys, values) = getattr(torch, self.dtype), self.shape

        def normal(last: str) -> torch.Tensor:
            return torch.randn(*tokens, *{"K": [keys], "V": [values], "": []}[last], device=device)

        inputs = {name: normal("K")[:, :, :: self.group].contiguous() for name in "qk"} | {"v": normal("V")}
        if not self.normalise:
            inputs |= {name: torch.nn.functional.normalize(inputs[name], dim=-1) for name in "qk"}
            inputs["k"] *= self.key_length
        inputs = {name: x.to(dtype) for name, x in inputs.items()}
        for name, last in GATES[self.member].items():
            drawn = normal(last)
            inputs[name] = DECAYS[self.decay](drawn) if name == "g" else (self.most_beta * drawn.sigmoid()).to(dtype)
            if self.gate_dtype:
                inputs[name] = inputs[name].to(getattr(torch, self.gate_dtype))
        cotangents = [normal("V").to(dtype)]
        if self.states:
            shape = len(self.borders) - 1 if self.borders else tokens[0], tokens[2], keys, values
            inputs["initial_state"] = torch.randn(shape, device=device) / 4
            cotangents.append(torch.randn(shape, device=device) / keys**0.5)
        return inputs, cotangents

    def ours(self, inputs: Tensors) -> Any:
        return getattr(gdn_ref, self.member)(
            **inputs,
            scale=self.scale,
            output_final_state=self.states,
            use_qk_l2norm_in_kernel=self.normalise,
            cu_seqlens=torch.tensor(self.borders) if self.borders else None,
        )

    def token_by_token(self, inputs: Tensors) -> Any:
        """In the dtype of the inputs."""
        q, k, v = *(inputs[name].repeat_interleave(self.group, 2) for name in "qk"), inputs["v"]
        if self.normalise:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        zero = torch.zeros_like(q[..., 0])
        gates = (inputs.get(name, inputs.get("beta", absent)) for name, absent in (("b", zero), ("w", zero + 1)))
        g, b, w = (x[..., None] if x.dim() == 3 else x for x in (inputs.get("g", zero), *gates))
        tokens = q * (self.scale or q.shape[-1] ** -0.5), k, v, g, b, w
        outputs, finals = [], []
        for number, (first, end) in enumerate(pairwise(self.borders or (0, q.shape[1]))):
            state = q.new_zeros(len(q), *q.shape[2:], v.shape[-1])
            if self.states:
                state = inputs["initial_state"][number : number + len(q)]
            # With every state kept for the backward, the largest case would take over 50 GB.
            large = state.nbytes * q.shape[1] > 1 << 31
            run = partial(checkpoint, recurrence, use_reentrant=False) if large else recurrence
            for start in range(first, end, _PIECE):
                output, state = run(state, *(x[:, start : min(start + _PIECE, end)] for x in tokens))
                outputs.append(output)
            finals.append(state)
        return torch.cat(outputs, 1), torch.cat(finals) if self.states else None


def results(function: Callable[[Tensors], Any], inputs: Tensors, cotangents: list[torch.Tensor]) -> Tensors:
    """The outputs, and the gradient of each input."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    outputs = [y for y in function(leaves) if y is not None]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), cotangents)
    names = ["o", "final_state"][: len(outputs)] + [f"d{name}" for name in leaves]
    return dict(zip(names, (*(y.detach() for y in outputs), *gradients), strict=True))
