"""Check every output and gradient of gdn_ref against fp64, and that a second call gives the same bits.

On a GPU this runs lengths up to 4100 and every tile configuration. Without one, it interprets small shapes.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext

import torch
import without_gpu
from cases import DECAYS, GATES, Case, results

from kernel_contract.core.tensors import same_bits
from kernel_contract.gdn_ref import configs

# Relative L2 error.
LIMITS = {"bfloat16": 5e-3, "float16": 1e-3, "float32": 1e-4}


def small_cases() -> Iterator[Case]:
    yield from (Case(member, "float32", (1, 70, 2, 16, 24), normalise=True) for member in GATES)
    yield from (Case(member, "bfloat16", (1, 150, 1, 128, 64), states=False) for member in GATES)
    yield Case("gated_delta_rule", "bfloat16", (1, 70, 64, 64, 16), "strong", group=2)  # Enough slots to work in bf16.
    yield Case("gdn2", "bfloat16", (1, 512, 2, 64, 64), "none", normalise=True)
    yield Case("gdn2", "bfloat16", (1, 130, 1, 128, 16), "mixed")
    for decay in ("none", "strong", "steep", "resets"):
        yield Case("gdn2", "bfloat16", (1, 130, 1, 64, 32), decay)
        yield Case("gdn2", "float32", (1, 70, 1, 16, 16), decay)
    yield Case("gdn2", "bfloat16", (1, 130, 1, 16, 16), "none")
    yield Case("gdn2", "float16", (2, 64, 1, 100, 72), scale=0.5)
    yield Case("gdn2", "float16", (1, 70, 1, 64, 16), "steep")
    yield Case("gated_delta_rule", "float32", (3, 1, 1, 16, 16))
    yield Case("kda", "float32", (1, 140, 2, 40, 16), borders=(0, 1, 1, 65, 140))
    yield Case("kda", "bfloat16", (1, 70, 2, 192, 80), group=2, normalise=True, most_beta=2)


def large_cases() -> Iterator[Case]:
    for member in GATES:
        yield Case(member, "bfloat16", (1, 4096, 2, 128, 128))
        yield Case(member, "float32", (1, 4096, 2, 128, 128), "mixed")
        yield Case(member, shape=(4, 333, 16, 128, 128), decay="strong", normalise=True)
        yield Case(member, shape=(1, 700, 16, 64, 128), decay="none", normalise=True, borders=(0, 64, 65, 400, 700))
        yield Case(member, shape=(4, 200, 8, 100, 40), decay="mixed", states=False)
        yield Case(member, "float16", (8, 200, 16, 64, 64), "steep")
        yield Case(member, shape=(16, 200, 16, 128, 128), normalise=True)  # Enough slots for tensor descriptors.
        yield Case(member, shape=(16, 200, 32, 128, 128), group=2, normalise=True)
        yield Case(member, shape=(1, 700, 30, 96, 192), group=3, normalise=True, borders=(0, 64, 65, 400, 700))
        yield Case(member, shape=(1, 512, 16, 256, 192), group=2, normalise=True)
        for dtype, batch in (("bfloat16", 2), ("bfloat16", 16), ("float32", 2)):
            yield from (Case(member, dtype, (batch, 200, 16, *sizes)) for sizes in ((256, 256), (192, 96), (96, 192)))
    for member in ("kda", "gated_delta_rule"):
        yield from (Case(member, shape=(1, 2048, 8, 96, 192), decay=name, most_beta=2) for name in ("none", "weak"))
        yield from (
            Case(member, "bfloat16", (1, 2048, 8, n, n), "none", True, most_beta=2) for n in (64, 100, 128, 136, 256)
        )
    for member in ("gdn2", "kda", "gated_delta_rule"):  # As the benchmark runs them.
        yield from (Case(member, shape=(2, 512, 8, 128, 128), decay=name, states=False) for name in DECAYS)
        yield Case(member, shape=(16, 200, 16, 128, 128), decay="strong", states=False)
        yield Case(member, shape=(1, 4100, 16, 128, 128), states=False)  # In parts, and the last is short.
        yield Case(member, shape=(2, 4100, 8, 64, 100), decay="none", group=2, normalise=True)
        yield from (Case(member, shape=(16, 200, 16, *sizes)) for sizes in ((104, 40), (64, 100)))
        yield from (Case(member, shape=(2, 512, 8, 128, 128), gate_dtype=name) for name in LIMITS)
        yield Case(member, shape=(4, 333, 16, 64, 64), decay="strong", normalise=True)
        yield Case(member, shape=(4, 333, 16, 128, 256), group=4)
    yield from (Case(member, shape=(16, 200, 16, 16, 24), decay="resets") for member in ("gla", "ssd"))


def errors(case: Case, device: str, *, twice: bool = True) -> tuple[dict[str, float], bool | None]:
    """Each result's error, and whether a second call gives the same bits, if one is made."""
    inputs, cotangents = case.draw(device)
    wide, wide_cotangents = {name: x.double() for name, x in inputs.items()}, [dy.double() for dy in cotangents]
    with without_gpu.as_if_on_gpu() if device == "cpu" else nullcontext():
        ours = {name: y.clone() for name, y in results(case.ours, inputs, cotangents).items()}
        again = results(case.ours, inputs, cotangents) if twice else None
    exact = results(case.token_by_token, wide, wide_cotangents)
    # Steep decay gives gradients below fp16's normal range, where the nearest fp16 number is the best answer.
    exact = {name: y.half().double() if ours[name].dtype == torch.float16 else y for name, y in exact.items()}
    found = {name: float((ours[name] - y).norm() / y.norm().clamp(min=1e-300)) for name, y in exact.items()}
    return found, all(same_bits(ours[name], again[name]) for name in ours) if again else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", default="0/1", help="I/N runs every Nth case, from the Ith")
    parser.add_argument("--repeat", type=int, default=sys.maxsize, help="call only the first so many cases twice")
    parser.add_argument("--first", type=int, help="run only so many cases")
    parser.add_argument("--twins", action="store_true", help="run the Triton kernels where Hopper runs Gluon ones")
    options = parser.parse_args()
    if options.twins:
        configs.runs_gluon = lambda device: False  # type: ignore[assignment]
    shard, shards = map(int, options.shard.split("/"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    launches = without_gpu.interpret() if device == "cpu" else None
    print(torch.cuda.get_device_name() if device == "cuda" else "Interpreted on the CPU")
    failures = 0
    cases = [*(large_cases() if device == "cuda" else ()), *small_cases()][: options.first]
    for number, case in enumerate(cases[shard::shards]):
        found, repeats = errors(case, device, twice=number < options.repeat)
        torch.cuda.empty_cache()  # Shards may share the GPU.
        good = repeats is not False and all(error <= LIMITS[case.dtype] for error in found.values())
        failures += not good
        figures = " ".join(f"{name} {error:.1e}" for name, error in found.items())
        label = f"{case.member} {case.dtype} {case.shape} {case.decay}"
        second = {True: "(repeats)", False: "(does not repeat)", None: "(called once)"}[repeats]
        print("ok  " if good else "FAIL", label, figures, second, flush=True)
    if launches and launches.out_of_bounds:
        raise SystemExit("a kernel reads or writes outside its tensors")
    raise SystemExit(f"{failures} cases fail" if failures else 0)


if __name__ == "__main__":
    main()
