"""The rounding that honest kernels do at a working precision. Every tolerance comes from these figures."""

import math
from dataclasses import dataclass

import torch

# Tolerances are this many times the modelled error.
MULTIPLE = 4.0


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    allow_tf32: bool
    multiple: float = MULTIPLE

    @property
    def tf32(self) -> bool:
        return self.allow_tf32 and self.dtype == torch.float32

    @property
    def accumulator(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def arithmetic(self) -> float:
        """One operation in registers. A GPU's fast exp, division and square root are good to 2 ulp."""
        return 4 * unit_roundoff(self.accumulator)

    @property
    def step(self) -> float:
        """One operation whose result is stored in the working dtype."""
        return max(unit_roundoff(self.dtype) / 2, self.arithmetic)

    @property
    def subnormal_step(self) -> float:
        return torch.finfo(self.dtype).tiny * torch.finfo(self.dtype).eps

    def summation(self, terms: int, correlated: float) -> float:
        """A running total of `terms` values, the worst honest order.

        Independent roundings add up as 0.3 sqrt(n). Repeated values round the same way each time, and tensor cores
        truncate; `correlated` is the number of roundings taken to add up linearly.
        """
        return (0.3 * math.sqrt(terms) + correlated) * unit_roundoff(self.accumulator)
