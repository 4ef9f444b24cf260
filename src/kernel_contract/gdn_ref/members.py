"""The six members of the family. For each head, with a state S of [K, V]:

    S <- diag(exp g) S;  u = w v - S^T (b k);  S <- S + k u^T;  o = scale S^T q

q and k are [B, T, H, K], v and o are [B, T, HV, V], and states are [N, HV, K, V] for N sequences. HV is a multiple of
H, and gates have HV heads. Each function returns (o, final_state), where the state is fp32, or None unless
`output_final_state`. `scale` defaults to K^-0.5.
`use_qk_l2norm_in_kernel` brings q and k to unit length first. With `cu_seqlens`, of [N + 1], B is 1 and sequence n is
tokens cu_seqlens[n] to cu_seqlens[n + 1].
"""

import torch
from torch import Tensor

from kernel_contract.gdn_ref.checks import check_tensors
from kernel_contract.gdn_ref.operators import forward_operator
from kernel_contract.gdn_ref.recurrence import Options, Recurrence, run_forward

Result = tuple[Tensor, Tensor | None]
SCALAR, BY_CHANNEL = {"g": "BTG", "beta": "BTG"}, {"g": "BTGK", "beta": "BTG"}  # The delta rule's gates.


def _in_whole_copies(x: Tensor, layout: str) -> Tensor:
    """The bf16 kernels copy 16 bytes at a time. Channels of zeros change nothing."""
    sides = [(0, -size % 8 if letter in "KV" else 0) for letter, size in zip(layout, x.shape, strict=True)]
    return torch.nn.functional.pad(x, [amount for side in reversed(sides) for amount in side])


def run_member(
    tensors: dict[str, Tensor],
    gate_layouts: dict[str, str],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalise: bool,
    cu_seqlens: Tensor | None,
    *,
    by_token: bool = False,
) -> Result:
    if initial_state is not None:
        tensors["initial_state"] = initial_state
    layouts = {"q": "BTHK", "k": "BTHK", "v": "BTGV", "initial_state": "NGKV", **gate_layouts}
    check_tensors(tensors, layouts, cu_seqlens)
    key_size, value_size = tensors["q"].shape[-1], tensors["v"].shape[-1]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())
    options = Options(
        key_size**-0.5 if scale is None else float(scale),
        bool(normalise),
        bool(output_final_state),
        by_token and not trains,
    )
    pads = tensors["q"].dtype == torch.bfloat16 and not options.by_token and (key_size % 8 or value_size % 8)
    if pads:
        tensors = {name: _in_whole_copies(x, layouts[name]) for name, x in tensors.items()}
    gates = tensors.get("g"), tensors.get("b", tensors.get("beta")), tensors.get("w")
    inputs = tensors["q"], tensors["k"], tensors["v"], *gates, tensors.get("initial_state"), cu_seqlens
    if torch.compiler.is_compiling():
        out, final, *_ = forward_operator(*inputs, *options)
    else:
        out, final, *_ = Recurrence.apply(options, *inputs) if trains else run_forward(inputs, options)
    if pads:
        out = out[..., :value_size].contiguous()
        final = final[..., :key_size, :value_size].contiguous() if output_final_state else None
    return out, final if output_final_state else None


def gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """GDN-2: decay g and erase gate b are [B, T, HV, K], and write gate w is [B, T, HV, V]."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g, "b": b, "w": w}, {"g": "BTGK", "b": "BTGK", "w": "BTGV"}
    return run_member(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Kimi Delta Attention: g is [B, T, HV, K], and b = w = beta is [B, T, HV]."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g, "beta": beta}, BY_CHANNEL
    return run_member(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Gated DeltaNet: g and b = w = beta are [B, T, HV]."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g, "beta": beta}, SCALAR
    return run_member(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Gated linear attention: g is [B, T, HV, K], b = 0 and w = 1."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g}, {"g": "BTGK"}
    return run_member(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


def ssd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """State space duality, as in Mamba-2: g is [B, T, HV], b = 0 and w = 1."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g}, {"g": "BTG"}
    return run_member(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Linear attention with no normaliser: g = 0, b = 0 and w = 1."""
    tensors = {"q": q, "k": k, "v": v}
    return run_member(tensors, {}, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
