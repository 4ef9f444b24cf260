"""Ids that `get_inputs` repeats in one pattern, and other ids that keep all that a right kernel may rely on."""

from collections.abc import Callable

import torch

from kernel_contract.tasks import discrete

Vary = Callable[[torch.Tensor], torch.Tensor]


def _restarted(x: torch.Tensor) -> torch.Tensor:
    """They may be positions in packed sequences, so they still count up from 0, in runs of other lengths."""
    lengths = torch.randint(1, max(int(x.max()), 0) + 2, x.shape, device=x.device)
    starts = lengths.cumsum(-1) - lengths
    at = torch.arange(x.shape[-1], device=x.device).expand_as(x).contiguous()
    return (at - starts.gather(-1, torch.searchsorted(starts, at, right=True) - 1)).to(x.dtype)


def _regrouped(x: torch.Tensor) -> torch.Tensor:
    """They stay sorted, and each run stays whole, since groups may be padded to fill a kernel's blocks."""
    ids, run = x.unique(return_inverse=True)
    return ids[torch.randint(len(ids), ids.shape, device=x.device).sort().values][run]


def _shuffled(x: torch.Tensor) -> torch.Tensor:
    """Rows stay whole, since a token's experts must differ."""
    return x[torch.randperm(len(x), device=x.device)]


def how_to_vary(name: str, x: torch.Tensor) -> Vary | None:
    """Ask this at an ordinary size. Each id comes twice or more, which borders and sizes do not."""
    if x.is_floating_point() or discrete.is_named_borders(name) or not 1 < len(x.unique()) <= x.numel() // 2:
        return None
    if (x.flatten().diff() >= 0).all():
        return _regrouped
    if not x[..., 0].any() and ((x.diff() == 1) | (x[..., 1:] == 0)).all():
        return _restarted
    return _shuffled if len(x) > 2 else None  # Two rows are the ends of edges, of which one may be sorted.
