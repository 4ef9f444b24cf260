"""Refuse input that the kernels do not support, and say why."""

import os
from itertools import pairwise

import torch

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SIZES = range(16, 129)


def check_tensors(tensors: dict[str, torch.Tensor], layouts: dict[str, str], sequences: int | None) -> None:
    """A layout names each dimension with one letter, as in BTHK. N is the number of sequences."""
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.dtype not in _DTYPES:
            raise TypeError(f"{name} must be bfloat16, float16 or float32, not {x.dtype}")
        if x.dim() != len(layouts[name]):
            raise ValueError(f"{name} must be [{', '.join(layouts[name])}], and has shape {list(x.shape)}")
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, and have {q.dtype}, {k.dtype} and {v.dtype}")
    if sequences is not None and len(q) != 1:
        raise ValueError(f"with cu_seqlens the batch size must be 1, and is {len(q)}")
    sizes = dict(zip("BTHK", q.shape, strict=True), V=v.shape[-1], N=len(q) if sequences is None else sequences)
    for name, x in tensors.items():
        if list(x.shape) != (wanted := [sizes[letter] for letter in layouts[name]]):
            raise ValueError(f"{name} must be [{', '.join(layouts[name])}] = {wanted}, and is {list(x.shape)}")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, and q is on {q.device}")
    if sizes["K"] not in _SIZES or sizes["V"] not in _SIZES:
        raise ValueError(f"head sizes must be from 16 to 128, and are K = {sizes['K']} and V = {sizes['V']}")
    if sizes["B"] * (sizes["T"] + 64 * (sequences or 1)) * sizes["H"] >= 2**31 or sizes["H"] >= 2**18:
        raise ValueError("tokens times heads must be below 2^31, and heads below 2^18")
    # Triton's own interpreter computes on the raw bits of bfloat16.
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and all(x.dtype != _DTYPES[0] for x in tensors.values())
    if not q.is_cuda and not interpreted:
        raise ValueError(f"the tensors must be on an NVIDIA GPU, and are on {q.device}")


def read_borders(cu_seqlens: torch.Tensor) -> list[int]:
    if not isinstance(cu_seqlens, torch.Tensor) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError("cu_seqlens must be a tensor of int32 or int64")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2:
        raise ValueError(f"cu_seqlens must be [N + 1] for N sequences, and has shape {list(cu_seqlens.shape)}")
    return list(cu_seqlens.tolist())


def check_borders(borders: list[int], length: int) -> None:
    if borders[0] != 0 or borders[-1] != length or any(end < first for first, end in pairwise(borders)):
        raise ValueError(f"cu_seqlens must rise from 0 to the number of tokens, {length}, and never fall")
