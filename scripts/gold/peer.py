"""The peers as the benchmarks call them: fla-core's Triton kernels, tuned anew for each shape, and cuDNN frontend."""

import gc
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner
from triton.testing import do_bench

TRIAL_MS = 5  # For each configuration. Triton's default is 100.


def from_fla(kind: str, member: str) -> Any:
    """Its function, or None if it is not installed. `kind` is chunk or fused_recurrent."""
    if not find_spec("fla"):
        return None
    os.environ.update(FLA_DISABLE_BACKEND_DISPATCH="1", FLA_CACHE_RESULTS="0")
    # Before Triton 3.7.1, fla refuses its scalar-decay backward on Hopper as miscompiled. Only its time is used here.
    vars(import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
    return getattr(import_module(f"fla.ops.{member}"), f"{kind}_{member}")


@cache
def _borders(batch: int, length: int) -> torch.Tensor:
    return torch.arange(batch + 1, dtype=torch.int32, device="cuda") * length


def from_cudnn(member: str) -> Any:
    """With fla's layout. On Hopper it takes equal heads of 128, beta in fp32, and q and k as they are."""
    name = {"kda": "kimi_delta_attention", "gated_delta_rule": "gated_delta_net"}[member]
    theirs = getattr(import_module("cudnn.linear_attention.ops"), name)

    def call(*inputs: torch.Tensor, **options: bool) -> tuple[torch.Tensor]:
        out = theirs(*(x.flatten(0, 1) for x in inputs), _borders(*inputs[0].shape[:2]), **options)[0]
        return (out.view_as(inputs[2]),)

    return call


@contextmanager
def tuned(folder: Path | None, name: str) -> Iterator[None]:
    """fla's keys leave out the batch and the length, so it would keep other shapes' winners. A folder records them."""
    found = (each for each in gc.get_objects() if issubclass(type(each), Autotuner))
    tuners = {f"{each.base_fn.__module__}.{each.base_fn.__name__}": each for each in found}
    file = folder and folder / f"{name}.json"
    known = json.loads(file.read_text()) if file and file.exists() else {}
    for kernel, tuner in tuners.items():
        tuner.do_bench = partial(do_bench, warmup=1, rep=TRIAL_MS)
        tuner.cache = {tuple(key): tuner.configs[place] for key, place in known.get(kernel, ())}
    yield
    if file:
        winners = {
            kernel: [(key, tuner.configs.index(config)) for key, config in tuner.cache.items()]
            for kernel, tuner in tuners.items()
        }
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(winners))
