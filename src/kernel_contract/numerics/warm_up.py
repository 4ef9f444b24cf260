"""Compile the judge's own kernels before any verdict needs them. Only a machine's first judges find no cache."""

from collections.abc import Callable

import torch
import torch._dynamo  # The first dispatch mode would import it, which takes seconds.

from kernel_contract.numerics import closeness_kernel, deviation_kernel, noise_kernel
from kernel_contract.numerics.noise_changes import Change
from kernel_contract.numerics.tolerance import OCTAVES


def warm_up(device: torch.device, heartbeat: Callable[[], None]) -> None:
    """For the commonest dtypes."""
    single, double, half = (
        torch.ones(2, dtype=kind, device=device) for kind in (torch.float32, torch.float64, torch.bfloat16)
    )
    for pair in ((single, single), (single, double), (double, double), (half, half), (half, double)):
        heartbeat()
        deviation_kernel.in_one_pass(*pair, 2, OCTAVES)
    for x in (single, half):
        closeness_kernel.in_one_pass(x, x, 0.0, loosely=False)
    noise_kernel.apply(Change.JITTER, single, single, 0, 0.0)
