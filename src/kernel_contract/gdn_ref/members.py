"""The six members of the family. For each head, with a state S of [K, V]:

    S <- diag(exp g) S;  u = w v - S^T (b k);  S <- S + k u^T;  o = scale S^T q

q and k are [B, T, H, K], v and o are [B, T, H, V], and states are [N, H, K, V] for N sequences. Each function returns
(o, final_state), where the state is fp32, or None unless `output_final_state`. `scale` defaults to K^-0.5.
`use_qk_l2norm_in_kernel` brings q and k to unit length first. With `cu_seqlens`, of [N + 1], B is 1 and sequence n is
tokens cu_seqlens[n] to cu_seqlens[n + 1].
"""

import torch
from torch import Tensor

from kernel_contract.gdn_ref.checks import check_borders, check_tensors, read_borders
from kernel_contract.gdn_ref.geometry import measure
from kernel_contract.gdn_ref.recurrence import Recurrence

Result = tuple[Tensor, Tensor | None]


@torch.compiler.disable
def _run(
    tensors: dict[str, Tensor],
    gate_layouts: dict[str, str],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalise: bool,
    cu_seqlens: Tensor | None,
) -> Result:
    if initial_state is not None:
        tensors["initial_state"] = initial_state
    borders = None if cu_seqlens is None else read_borders(cu_seqlens)
    layouts = {"q": "BTHK", "k": "BTHK", "v": "BTHV", "initial_state": "NHKV", **gate_layouts}
    check_tensors(tensors, layouts, None if borders is None else len(borders) - 1)
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    if borders is not None:
        check_borders(borders, q.shape[1])
    gates = tensors.get("g"), tensors.get("b", tensors.get("beta")), tensors.get("w")
    settings = (
        measure(q, v, borders),
        q.shape[-1] ** -0.5 if scale is None else float(scale),
        normalise,
        output_final_state,
    )
    result: Result = Recurrence.apply(*settings, q, k, v, *gates, initial_state)
    return result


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
    """GDN-2: decay g and erase gate b are [B, T, H, K], and write gate w is [B, T, H, V]."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g, "b": b, "w": w}, {"g": "BTHK", "b": "BTHK", "w": "BTHV"}
    return _run(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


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
    """Kimi Delta Attention: g is [B, T, H, K], and b = w = beta is [B, T, H]."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g, "beta": beta}, {"g": "BTHK", "beta": "BTH"}
    return _run(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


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
    """Gated DeltaNet: g and b = w = beta are [B, T, H]."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g, "beta": beta}, {"g": "BTH", "beta": "BTH"}
    return _run(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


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
    """Gated linear attention: g is [B, T, H, K], b = 0 and w = 1."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g}, {"g": "BTHK"}
    return _run(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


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
    """State space duality, as in Mamba-2: g is [B, T, H], b = 0 and w = 1."""
    tensors, layouts = {"q": q, "k": k, "v": v, "g": g}, {"g": "BTH"}
    return _run(tensors, layouts, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)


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
    return _run(tensors, {}, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
