"""Time gdn_ref on a GPU, beside fla-core if it can be imported. bf16 with fp32 decay, and K = V = 128."""

import argparse
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from cases import DECAYS, Case

from kernel_contract import gdn_ref

SHAPES = ((2, 2048, 8), (4, 4096, 16), (1, 32768, 8))
CALLS = 10


def measure(call: Callable[[], object]) -> tuple[Counter[str], float, float]:
    """Microseconds by kernel, wall milliseconds, and peak megabytes above what was already held."""
    walls = []
    for _ in range(CALLS):
        torch.cuda.reset_peak_memory_stats()
        held, started = torch.cuda.memory_allocated(), time.perf_counter()
        call()
        torch.cuda.synchronize()
        walls.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
    kernels = Counter({each.key: round(each.self_device_time_total / CALLS) for each in profile.key_averages()})
    return +kernels, 1e3 * statistics.median(walls), peak / 2**20


def report(label: str, function: Any, case: Case, *, by_kernel: bool) -> None:
    inputs, (dout,) = case.draw("cuda")
    leaves = [x.requires_grad_() for x in inputs.values()]
    both = measure(lambda: torch.autograd.grad(function(*leaves)[0], leaves, dout))
    out = function(*leaves)[0]
    backward = measure(lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True))
    figures = (f"{kernels.total() / 1e3:.2f} | {wall:.2f} | {peak:.0f}" for kernels, wall, peak in (backward, both))
    print(f"| {case.member} | {case.shape[:3]} | {case.decay} | {label} | {' | '.join(figures)} |", flush=True)
    if by_kernel:
        print(", ".join(f"{name[:40]} {micros} us" for name, micros in both[0].most_common(8)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", nargs="+", choices=["gdn2", "kda", "gated_delta_rule"], default=["gdn2"])
    parser.add_argument("--decays", nargs="+", choices=DECAYS, default=["weak"])
    parser.add_argument("--by-kernel", action="store_true", help="also list the slowest kernels of each step")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    print(torch.cuda.get_device_name())
    columns = "kernel ms | wall ms | peak MB"
    print(f"| Member | B, T, H | Decay | Library | Backward: {columns} | With forward: {columns} |")
    print("|---" * 10 + "|")
    for member in options.members:
        libraries = {"gdn_ref": getattr(gdn_ref, member)}
        if find_spec("fla"):
            libraries["fla"] = getattr(import_module(f"fla.ops.{member}"), f"chunk_{member}")
        for case in (
            Case(member, "bfloat16", (*shape, 128, 128), decay, states=False)
            for shape in SHAPES
            for decay in options.decays
        ):
            for label, function in libraries.items():
                report(label, function, case, by_kernel=options.by_kernel)


if __name__ == "__main__":
    main()
