"""Time gdn_ref on a GPU, beside fla-core if it can be imported. bf16 with fp32 decay, and K = V = 128."""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch
from cases import DECAYS, Case
from triton.runtime.autotuner import Autotuner

from kernel_contract import gdn_ref

MEMBERS = ("gdn2", "kda", "gated_delta_rule")
SHAPES = ((2, 2048, 8), (4, 4096, 16), (1, 32768, 8))
CALLS, PROFILED_CALLS = 30, 10
FIRST_CALL = """
import time, torch
from cases import Case, results
case = Case("gdn2", shape=(2, 2048, 8, 128, 128), normalise=True)
drawn, started = case.draw("cuda"), time.monotonic()
results(case.ours, *drawn), torch.cuda.synchronize()
print(f"The first forward and backward of gdn2, with a cold cache: {time.monotonic() - started:.1f} s")
"""


@dataclass(frozen=True)
class Cost:
    by_kernel: Counter[str]  # Microseconds.
    wall_ms: float
    peak_mb: float  # Above what was already held.

    @property
    def kernel_ms(self) -> float:
        return self.by_kernel.total() / 1e3

    def __str__(self) -> str:
        return f"{self.kernel_ms:.3f} | {self.wall_ms:.2f} | {self.peak_mb:.0f}"


def measure(call: Callable[[], object]) -> Cost:
    walls = []
    for _ in range(CALLS):
        torch.cuda.reset_peak_memory_stats()
        held, started = torch.cuda.memory_allocated(), time.perf_counter()
        call()
        torch.cuda.synchronize()
        walls.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated() - held
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    micros = {each.key: round(each.self_device_time_total / PROFILED_CALLS) for each in profile.key_averages()}
    return Cost(+Counter(micros), 1e3 * statistics.median(walls), peak / 2**20)


def costs(function: Any, leaves: list[torch.Tensor], dout: torch.Tensor) -> tuple[Cost, Cost]:
    """Of the backward, and of the forward with the backward."""
    both = measure(lambda: torch.autograd.grad(function(*leaves)[0], leaves, dout))
    out = function(*leaves)[0]
    return measure(lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)), both


def bytes_a_millisecond() -> float:
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes / measure(lambda: target.copy_(source)).kernel_ms


def libraries(member: str) -> dict[str, Any]:
    if not find_spec("fla"):
        return {"gdn_ref": getattr(gdn_ref, member)}
    os.environ.update(FLA_DISABLE_BACKEND_DISPATCH="1", FLA_CACHE_RESULTS="0")
    # Before Triton 3.7.1, fla refuses its scalar-decay backward on Hopper as miscompiled. Only its time is used here.
    vars(import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
    return {"gdn_ref": getattr(gdn_ref, member), "fla": getattr(import_module(f"fla.ops.{member}"), f"chunk_{member}")}


def forget_tuning() -> None:
    """fla's autotuning keys leave out the batch and the length, so it would keep another shape's winners."""
    for each in gc.get_objects():
        if issubclass(type(each), Autotuner):
            each.cache.clear()


def compare(member: str, shape: tuple[int, ...], decay: str, bandwidth: float, *, by_kernel: bool) -> list[float]:
    """Print a row for each library. Gives fla's kernel time over ours, for each pass."""
    inputs, (dout,) = Case(member, "bfloat16", (*shape, 128, 128), decay, states=False).draw("cuda")
    leaves = [x.requires_grad_() for x in inputs.values()]
    floor = (2 * sum(x.nbytes for x in leaves) + dout.nbytes) / bandwidth
    found = {label: costs(function, leaves, dout) for label, function in libraries(member).items()}
    for label, (backward, both) in found.items():
        print(f"| {member} | {shape} | {decay} | {label} | {floor:.3f} | {backward} | {both} |", flush=True)
        for cost in (backward, both) if by_kernel else ():
            print("   ", ", ".join(f"{name[:40]} {micros} us" for name, micros in cost.by_kernel.most_common(8)))
    pairs = zip(found["gdn_ref"], found.get("fla", ()), strict=False)
    return [peer.kernel_ms / ours.kernel_ms for ours, peer in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", nargs="+", choices=MEMBERS, default=MEMBERS)
    parser.add_argument("--decays", nargs="+", choices=DECAYS, default=["weak", "strong", "steep"])
    parser.add_argument("--by-kernel", action="store_true", help="also list the slowest kernels of each step")
    parser.add_argument("--first-call", action="store_true", help="also time a first call, in a process of its own")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    bandwidth, columns = bytes_a_millisecond(), "kernel ms | wall ms | peak MB"
    print(f"{torch.cuda.get_device_name()}, which copies at {bandwidth / 1e9:.1f} TB/s")
    print(f"| Member | B, T, H | Decay | Library | Memory floor ms | Backward: {columns} | With forward: {columns} |")
    print("|---" * 11 + "|")
    ratios = defaultdict(list)
    for member, shape in product(options.members, SHAPES):
        forget_tuning()
        for decay in options.decays:
            ratios[member, decay].append(compare(member, shape, decay, bandwidth, by_kernel=options.by_kernel))
    for (member, decay), by_shape in ratios.items():
        for name, each in zip(("backward", "with forward"), zip(*by_shape, strict=True), strict=False):
            mean = statistics.geometric_mean(each)
            print(f"{member}, {decay} decay, {name}: {mean:.2f} times as fast as fla, and at least {min(each):.2f}")
    if options.first_call:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TRITON_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", FIRST_CALL], cwd=Path(__file__).parent, env=environment, check=True)


if __name__ == "__main__":
    main()
