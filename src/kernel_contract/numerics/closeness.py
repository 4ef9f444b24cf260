"""Tests of each element against one other, which need no oracle. Both tensors have one dtype."""

from collections.abc import Iterator

import torch

from kernel_contract.core.tensors import Flag, bits, computable

_CHUNK = 1 << 23
_IN_ONE_PASS = (torch.float32, torch.float16, torch.bfloat16)


def within_roundings(values: torch.Tensor, centre: torch.Tensor, relative: float) -> Flag:
    """Whether each element has the centre's bits, or is within this share of it. Such a difference is exact."""
    if _has_kernel(centre):
        return _on_gpu(values, centre, relative, loosely=False)
    close = [
        (((got - want).abs_().sub_(want.abs(), alpha=relative) <= 0) | (bits(got) == bits(want))).all()
        for got, want in _chunks(values, centre)
    ]
    return torch.stack(close).all()


def allclose(values: torch.Tensor, centre: torch.Tensor, limit: float) -> Flag:
    """KernelBench's test."""
    if _has_kernel(centre):
        return _on_gpu(values, centre, limit, loosely=True)
    pairs = (map(computable, pair) for pair in _chunks(values, centre))
    return all(torch.equal(want, got) or torch.allclose(want, got, rtol=limit, atol=limit) for got, want in pairs)


def _chunks(values: torch.Tensor, centre: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return zip(values.reshape(-1).split(_CHUNK), centre.reshape(-1).split(_CHUNK), strict=True)


def _has_kernel(centre: torch.Tensor) -> bool:
    return centre.is_cuda and centre.dtype in _IN_ONE_PASS and centre.numel() > 0


def _on_gpu(values: torch.Tensor, centre: torch.Tensor, limit: float, *, loosely: bool) -> torch.Tensor:
    from kernel_contract.numerics.closeness_kernel import in_one_pass  # A judge on the CPU needs no Triton.

    return in_one_pass(values.reshape(-1), centre.reshape(-1), limit, loosely=loosely)
