"""Count, measure and disable Triton launches on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from triton.compiler.compiler import CompiledKernel

from kernel_contract.core.verdict import KernelUsage
from kernel_contract.runner.launches import Launches

_DELAY_CYCLES = 4_000_000  # About 2 ms.


def shared_limit() -> int:
    properties: Any = torch.cuda.get_device_properties(0)
    return int(properties.shared_memory_per_block_optin)


def install(launches: Launches) -> None:
    real_launcher = CompiledKernel.run.fget
    limit = shared_limit()
    captured = False

    def watch(kernel: Any, stream: int, arguments: Any) -> None:
        nonlocal captured
        if torch.cuda.is_current_stream_capturing():
            captured = True
        elif stream != 0:
            # Hold the side stream back, so that a missing join shows every time.
            launches.side_stream = True
            torch.cuda._sleep(_DELAY_CYCLES)
        if launches.see_arguments:
            launches.see_arguments(arguments)
        usage = KernelUsage(
            name=kernel.name[:200],
            registers=kernel.n_regs,
            threads=kernel.metadata.num_warps * 32,
            spill_bytes=kernel.n_spills * 4,
            shared_bytes=kernel.metadata.shared,
            shared_limit=limit,
            tensor_columns=getattr(kernel.metadata, "tmem_size", 0) or 0,
        )
        launches.kernels[usage] = None

    def launcher(kernel: Any) -> Callable[..., None]:
        real = real_launcher(kernel)

        def launch(*arguments: Any) -> None:
            launches.count += 1
            if launches.watched and not launches.tuning:
                launches.grid_height = max(launches.grid_height, *map(int, arguments[1:3]))
                watch(kernel, arguments[3], arguments[4:])
            if not launches.disabled:
                real(*arguments)

        return launch

    real_replay = torch.cuda.CUDAGraph.replay

    def replay(graph: torch.cuda.CUDAGraph) -> None:
        if captured:
            launches.count += 1
            launches.opaque = True
        if not (captured and launches.disabled):
            real_replay(graph)

    CompiledKernel.run = property(launcher)
    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign, assignment]
