"""Put other people's kernels through the numerical gates: torch.compile's, and Liger-Kernel's if it can be imported.

They are trusted, so they run in this process, and only their values are judged. Rows are appended to a JSON Lines file.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernel_contract import list_tasks
from kernel_contract.core.calls import run_model
from kernel_contract.core.errors import describe
from kernel_contract.core.probe import Probe
from kernel_contract.gates import GATES
from kernel_contract.judge.judge import choose_device
from kernel_contract.judge.oracle import Dropped, Oracle
from kernel_contract.judge.sweep import least_passing_scale
from kernel_contract.tasks.catalog import read_task
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

# Inductor leaves the work of these families to cuBLAS and cuDNN.
LIBRARY_FAMILIES = ("matmul", "attention", "convolution")


def liger(module: str, name: str) -> Any:
    return getattr(import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function").apply


LIGER: dict[str, Callable[..., Any]] = {
    "relu_squared": lambda x: liger("relu_squared", "ReLUSquared")(x),
    "swiglu": lambda gate, up: liger("swiglu", "SiLUMul")(gate, up),
    "geglu": lambda packed: liger("geglu", "GELUMul")(*(half.contiguous() for half in packed.chunk(2, -1))),
    "softmax": lambda x: liger("softmax", "Softmax")(x),
    "rms_norm": lambda x, weight: liger("rms_norm", "RMSNorm")(x, weight, 1e-6, 0.0, "gemma"),
    "layer_norm": lambda x, weight, bias: liger("layer_norm", "LayerNorm")(x, weight, bias, 1e-5),
    "add_rms_norm": lambda *tensors: liger("fused_add_rms_norm", "FusedAddRMSNorm")(*tensors, 1e-6, 0.0, "gemma"),
    "cross_entropy": lambda x, y: liger("cross_entropy", "CrossEntropy")(x.float(), y, None, -100, 0.0, 0.0, "none")[0],
}


class Form(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*fresh(inputs))


def fresh(tensors: Any) -> Any:
    """Liger-Kernel writes into what it is given."""
    return tree_map_only(torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), tensors)


def compiled(model: Any) -> Any:
    import_module("torch._dynamo").config.recompile_limit = 64
    import_module("torch.fx.experimental._config").use_duck_shape = False  # type: ignore[attr-defined]
    torch.compiler.reset()
    return torch.compile(model, dynamic=True, fullgraph=True)


def judge(name: str, peer: str, device: str) -> dict[str, Any]:
    task = Task(Problem(*read_task(name)), choose_device(device), "contract")
    plan = task.plan(task.full_shape(), task.battery)
    form = Form(LIGER[name] if peer == "liger" else compiled(task.build((), None, 0)))

    def fault(oracle: Oracle, probe: Probe) -> str | None:
        try:
            case = oracle.case(probe)
            outputs = run_model(form, case.given.inputs, fresh(case.given.cotangents)).tensors
        except Dropped:
            return None
        mismatch = case.compare([y.to(want.dtype).contiguous() for y, want in zip(outputs, case.expected, strict=True)])
        oracle.forget_cases()
        if probe.shape == plan.full:
            torch.cuda.empty_cache()
        if mismatch is None:
            return None
        found = f"{mismatch.got:.6g} for {mismatch.expected:.6g}"
        return f"on {probe.describe(task.names)} ({case.summary}), {mismatch.sentence}: {found}"

    @cache
    def failures(scale: float) -> list[str]:
        oracle, found = Oracle(task, 0, tf32=True, scale=scale), []
        for gate in (gate for gate in GATES if not gate.not_applicable(plan)):
            probes = (
                p
                for p in gate.probes(plan)
                if p.backward != "partial" and p == p.essence and p.repeats == 1 and not p.scalars
            )
            if reason := next(filter(None, (fault(oracle, probe) for probe in probes)), None):
                found.append(f"{gate.name}: {reason}")
                if scale != 1:
                    break
        return found

    row: dict[str, Any] = {"id": f"{name}/{peer}", "kind": "peer"}
    try:
        least = least_passing_scale(lambda scale: not failures(scale), at_default=not failures(1))
    except Exception as error:
        return row | {"outcome": "unscored", "reason": describe(error)}
    outcome = "violation" if failures(1) else "pass"
    return row | {"outcome": outcome, "reason": "; ".join(failures(1)), "least_scale": least}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", help="rows, as task/compile or task/liger")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()
    work = [(name, "liger") for name in LIGER if find_spec("liger_kernel")]
    work += [(task.id, "compile") for task in list_tasks() if task.family not in LIBRARY_FAMILIES]
    work = [item for item in work if not options.only or "/".join(item) in options.only]
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for result in [pool.submit(judge, *item, options.device) for item in work]:
            row = result.result()
            with options.out.open("a") as out:
                print(json.dumps(row), file=out)
            print(row["id"], row["outcome"], row["reason"], flush=True)


if __name__ == "__main__":
    main()
