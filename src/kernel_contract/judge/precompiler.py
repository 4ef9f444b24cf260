"""Use idle cores to compile a candidate's kernels for the probes to come, while the runner does the earlier ones."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kernel_contract.core.probe import Probe
from kernel_contract.judge.oracle import Oracle
from kernel_contract.sandbox.protocol import Failure, Precompile, Rehearsal
from kernel_contract.tasks.task import Task

_LEAST_CORES, _MOST_CORES, _MANY_CORES = 3, 12, 8
# Errors of a kernel's text. Others may come from a stride or a dtype that is different on real tensors.
_WHATEVER_ITS_ARGUMENTS = re.compile(
    r"module '[\w.]+' has no attribute|NameError|unsupported AST node type|program_id axis must be"
)
# By these a real call could take another path: the card, addresses, layouts, dtypes, which operators run or raise, and
# what a compiled kernel needs.
_GUESSED = re.compile(
    r"get_device|driver|target_info|environ|data_ptr|memory_format|channels_last|autocast|custom_fwd|\.type\(|"
    r"register_fake|except|finally|suppress|warmup(\(|=True)"
)


def pays(task: Task, text: str) -> bool:
    return task.on_gpu and "triton" in text


def is_certain(failure: Failure, text: str) -> bool:
    """Whether a real call of this code would fail as its rehearsal has."""
    in_the_text = failure.kind == "compile_error" and _WHATEVER_ITS_ARGUMENTS.search(failure.message)
    return bool(in_the_text or failure.kind == "slow_compile") and not _GUESSED.search(text)


def idle_cores() -> int:
    """How many compilers to start now. With fewer than a few, they would only slow the runner down."""
    running = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    idle = min(len(os.sched_getaffinity(0)) - 1, (os.cpu_count() or 1) - running, _MOST_CORES)
    return idle if idle >= _LEAST_CORES else 0


def cores_for(task: Task) -> int:
    """For the probes to come. Judges on a GPU often wait for it, so there even busy cores have time to spare."""
    return idle_cores() or _LEAST_CORES * (task.on_gpu and len(os.sched_getaffinity(0)) >= _MANY_CORES)


def request(oracle: Oracle, entry: str, probes: Iterable[Probe], winners: dict[str, int], cores: int) -> Precompile:
    """With a rehearsal for each kind of call among the probes. They hold shapes, and no values."""
    task, found = oracle.task, []
    inputs = cache(task.inputs.stand_ins)
    for probe in dict.fromkeys(map(_kind, probes)):
        with suppress(Exception):  # `get_inputs` reads the values that it draws, say.
            rehearsal = Rehearsal(
                inputs=inputs(Probe(probe.shape, "own", probe.dtype, scalars=probe.scalars)),
                arguments=task.arguments(probe.shape, oracle.build_seed, probe.scalars),
                dtype=getattr(torch, probe.dtype) if probe.dtype else None,
                training=task.training and not probe.evaluating,
                layouts=probe.layouts,
                backward=probe.backward or ("once" if task.training_step else None),
                config=probe.config,
            )
            found.append(rehearsal)
    if not task.on_gpu:
        return Precompile(entry, found, winners, 90, cores, None)
    card: Any = torch.cuda.get_device_properties(task.device)
    return Precompile(entry, found, winners, 10 * card.major + card.minor, cores, card.shared_memory_per_block_optin)


def _kind(probe: Probe) -> Probe:
    """What can change the kernels that a call needs."""
    kept = ("dtype", "scalars", "evaluating", "layouts", "config")
    backward = probe.backward if probe.backward in (None, "partial") else "once"
    return Probe(probe.shape, "own", backward=backward, **{name: getattr(probe, name) for name in kept})
