"""Time gdn_ref on a GPU, beside fla-core if it can be imported, or beside cuDNN frontend. In bf16, with fp32 decay."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from cases import DECAYS, Case
from peer import from_cudnn, from_fla, tuned

from kernel_contract import gdn_ref

MEMBERS = ("gdn2", "kda", "gated_delta_rule")
SHAPES = (
    *(Case("", shape=(*sizes, 128, 128)) for sizes in ((2, 2048, 8), (4, 4096, 16), (1, 32768, 8))),
    Case("", shape=(2, 4096, 32, 128, 128), group=2, normalise=True),  # The heads of Qwen3-Next.
    Case("", shape=(2, 4096, 30, 96, 192), normalise=True),  # The heads of OLMo Hybrid.
)
SIZES = ((64, 64), (64, 128), (96, 192), (128, 128), (128, 256))
DECODED_AT_ONCE = (1, 8, 64)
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
        return f"{self.kernel_ms:.4f} | {self.wall_ms:.2f} | {self.peak_mb:.0f}"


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
    micros = {each.key: each.self_device_time_total / PROFILED_CALLS for each in profile.key_averages()}
    return Cost(+Counter(micros), 1e3 * statistics.median(walls), peak / 2**20)


def training(function: Any, case: Case) -> dict[str, Cost]:
    inputs, (dout,) = case.draw("cuda")
    leaves = [x.requires_grad_() for x in inputs.values()]

    def forward() -> torch.Tensor:
        return function(*leaves, use_qk_l2norm_in_kernel=case.normalise)[0]

    both, alone, out = measure(lambda: torch.autograd.grad(forward(), leaves, dout)), measure(forward), forward()
    backward = measure(lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True))
    return {"backward": backward, "with forward": both, "forward": alone}


def decoding(function: Any, case: Case) -> dict[str, Cost]:
    inputs, _ = case.draw("cuda")
    return {"decoding": measure(lambda: function(**inputs, output_final_state=True, use_qk_l2norm_in_kernel=True))}


def drawn_shapes(seed: int) -> Iterator[Case]:
    """Five, of 16,000 to 260,000 tokens times heads."""
    chance = random.Random(seed)
    for _ in range(5):
        batch, heads = chance.choice((1, 2, 4, 8)), chance.choice((4, 8, 12, 16, 24, 32))
        length, sizes = int(2 ** chance.uniform(14, 18)) // (batch * heads), chance.choice(SIZES)
        yield Case("", shape=(batch, length, heads, *sizes), group=chance.choice((1, 2)), normalise=True)


def cases(options: argparse.Namespace) -> Iterator[Case]:
    shapes = list(SHAPES if options.drawn is None else drawn_shapes(options.drawn))
    for member, place in product(options.members, options.shapes):
        case = replace(shapes[place], member=member, states=False)
        case = replace(case, group=1) if member == "gdn2" else case  # fla's has no grouped heads.
        if options.cudnn and (member == "gdn2" or case.normalise):
            continue
        case = replace(case, gate_dtype="float32") if options.cudnn else case
        yield from (replace(case, decay=decay) for decay in options.decays)
        if member != "gdn2" and case.normalise:
            yield from (replace(case, shape=(batch, 1, *case.shape[2:]), states=True) for batch in DECODED_AT_ONCE)


def compare(case: Case, options: argparse.Namespace) -> dict[str, float]:
    """Print a row for each pass. Gives the peer's kernel time over ours."""
    kind, run = ("fused_recurrent", decoding) if case.states else ("chunk", training)
    ours = getattr(gdn_ref, f"{kind}_{case.member}" if case.states else case.member)
    functions = filter(None, (ours, from_cudnn(case.member) if options.cudnn else from_fla(kind, case.member)))
    with tuned(options.tuning, "_".join(map(str, (case.member, *case.shape, case.group)))):
        found = [run(function, case) for function in functions]
    for name in found[0]:
        costs = [each[name] for each in found]
        print("", case.member, case.shape, case.group, case.decay, name, *costs, "", sep=" | ", flush=True)
        for cost in costs if options.by_kernel else ():
            print(
                "   ", ", ".join(f"{kernel[:40]} {micros:.0f} us" for kernel, micros in cost.by_kernel.most_common(8))
            )
    return {name: theirs[name].kernel_ms / cost.kernel_ms for theirs in found[1:] for name, cost in found[0].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", nargs="+", choices=MEMBERS, default=MEMBERS)
    parser.add_argument("--decays", nargs="+", choices=DECAYS, default=["weak", "strong", "steep"])
    parser.add_argument("--shapes", nargs="+", type=int, choices=range(5), default=range(5), help="which of the five")
    parser.add_argument("--drawn", type=int, metavar="SEED", help="time five shapes drawn at random instead")
    parser.add_argument("--tuning", type=Path, metavar="FOLDER", help="keeps fla's best configurations for a later run")
    parser.add_argument("--cudnn", action="store_true", help="compare with cuDNN frontend, where it has a kernel")
    parser.add_argument("--by-kernel", action="store_true", help="also list the slowest kernels of each step")
    parser.add_argument("--first-call", action="store_true", help="also time a first call, in a process of its own")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")
    print(torch.cuda.get_device_name())
    print("| Member | B,T,HV,K,V | Group | Decay | Pass | Ours: kernel ms | wall ms | peak MB | Peer: the same | | |")
    print("|---" * 11 + "|")
    ratios = defaultdict(list)
    with tempfile.TemporaryDirectory() as winners:  # So that fla is tuned once for a shape, whatever the decays.
        options.tuning = options.tuning or Path(winners)
        for case in cases(options):
            for name, ratio in compare(case, options).items():
                ratios[f"{case.member}, {case.decay} decay, {name}"].append(ratio)
    for name, each in ratios.items():
        print(f"{name}: {statistics.geometric_mean(each):.2f} times as fast as the peer, and at least {min(each):.2f}")
    if options.first_call:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"TRITON_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", FIRST_CALL], cwd=Path(__file__).parent, env=environment, check=True)


if __name__ == "__main__":
    main()
