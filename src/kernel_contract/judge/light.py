"""The speed of light: the least time that a task's bytes and products take at this card's measured rates."""

from collections.abc import Callable

import torch
from pydantic import BaseModel, NonNegativeFloat, PositiveFloat

from kernel_contract.core.tensors import set_math_policy
from kernel_contract.judge.demand import Demand

_BYTES, _SIDE, _CALLS, _TRIES = 1 << 29, 4096, 8, 3


class Rates(BaseModel):
    bytes_per_second: PositiveFloat
    half_flops: PositiveFloat
    tf32_flops: PositiveFloat


def _seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # The host gets ahead meanwhile.
        start.record()
        for _ in range(_CALLS):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / _CALLS / 1e3)
    return float(min(times))


def measure_rates(device: torch.device) -> Rates:
    """The best that PyTorch gets from the card, which must be idle. Zeros draw the least power, so clocks stay high."""
    set_math_policy(tf32_products=True, tf32_convolutions=True)

    def flops(dtype: torch.dtype) -> float:
        a = torch.zeros(_SIDE, _SIDE, dtype=dtype, device=device)
        return 2 * _SIDE**3 / _seconds(lambda: a @ a.T)

    x = torch.ones(_BYTES // 4, device=device)
    first, second = x.chunk(2)
    quickest = min(_seconds(x.sum), _seconds(lambda: first.copy_(second)), _seconds(lambda: x.fill_(1)))
    return Rates(bytes_per_second=_BYTES / quickest, half_flops=flops(torch.float16), tf32_flops=flops(torch.float32))


class Floor(BaseModel):
    """In seconds."""

    memory: NonNegativeFloat
    products: NonNegativeFloat

    @classmethod
    def of(cls, demand: Demand, rates: Rates, dtype: torch.dtype) -> "Floor":
        flops = rates.tf32_flops if dtype.itemsize > 2 else rates.half_flops
        return cls(memory=demand.nbytes / rates.bytes_per_second, products=demand.flops / flops)

    @property
    def seconds(self) -> float:
        return max(self.memory, self.products)

    def standing(self, baseline: float, at_most: float) -> float | None:
        """What is left of it, once the baseline is timed and the judge's own clock has shown `at_most`.

        Algebra can spare a kernel most of the reference's products, and a right result in less time proves that.
        A baseline under the floor shows that the count is wrong.
        """
        floors = [self.memory] + [self.products] * (at_most >= self.products)
        return max((floor for floor in floors if 0 < floor < baseline), default=None)
