"""Time single calls on the host's clock, from an idle GPU with a cold L2 until every stream has finished."""

import gc
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from kernel_contract.sandbox import driver


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        size = 2 * torch.cuda.get_device_properties(device).L2_cache_size
        self._ballast = torch.empty(size // 4, dtype=torch.int32, device=device)
        self._wait = driver.library().cuCtxSynchronize

    def flush_cache(self) -> None:
        self._ballast.zero_()

    def time(self, function: Callable[..., Any], arguments: list[Any]) -> tuple[float, Any]:
        wait = self._wait
        self.flush_cache()
        wait()
        gc.disable()
        try:
            start = perf_counter()
            result = function(*arguments)
            wait()
            return perf_counter() - start, result
        finally:
            gc.enable()

    def floor(self) -> float:
        """Half the time of the smallest launch: no call that runs a kernel can be faster."""
        return min(self.time(self._ballast[:1].zero_, [])[0] for _ in range(5)) / 2
