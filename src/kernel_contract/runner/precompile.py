"""Go through calls that are yet to come on empty tensors, and compile their Triton kernels side by side.

This process has no GPU and launches nothing. All that it leaves is in the candidate's own compile cache, so a call
that it cannot follow only costs the runner that compilation.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernel_contract.core.calls import Script, run_model
from kernel_contract.core.held import Part
from kernel_contract.core.layouts import lay_out
from kernel_contract.runner.cpu import compiler, fake_cuda
from kernel_contract.runner.loading import MODULE, import_candidate
from kernel_contract.sandbox.protocol import Precompile, Rehearsal


def run(request: Precompile, scratch: Path) -> NoReturn:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.compiler.set_stance("force_eager")
    compiler.install(request.capability)
    fake_cuda.install(MODULE)
    _compile_in_children(request.processes)
    with fake_cuda.FakeCuda(MODULE, "meta"):
        entry = getattr(import_candidate(scratch), request.entry)
        for rehearsal in request.rehearsals:
            _choose_configs(rehearsal.config, request.winners)
            with suppress(Exception):  # It reads a value, say.
                _rehearse(entry, rehearsal)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _rehearse(entry: Any, rehearsal: Rehearsal) -> None:
    args, kwargs = rehearsal.arguments
    with torch.device("meta"):
        model = entry(*args, **kwargs).to("meta").train(rehearsal.training)
    if rehearsal.dtype:
        model.to(rehearsal.dtype)
    outputs = []
    if rehearsal.backward:
        with patch.object(JITFunction, "run"):  # Only the outputs' shapes are wanted.
            outputs = run_model(model, rehearsal.inputs).outputs
    like = [y.new_empty(y.shape) if y.is_floating_point() else None for y in outputs]
    inputs, cotangents = lay_out(rehearsal.inputs, like, rehearsal.layouts)
    trained = tuple(Part(name, tuple(x.shape)) for name, x in model.named_parameters() if x.requires_grad)
    run_model(model, inputs, cotangents, Script(rehearsal.backward or "once", parameters=trained))


def _compile_in_children(most: int) -> None:
    """Triton launches nothing when its compile step gives no kernel. Threads would share one Python front end."""
    compile_now, seen, running = JITFunction._do_compile, set(), set[int]()

    def compile_later(function: Any, key: Any, *args: Any, **kwargs: Any) -> None:
        if (function, key) in seen:
            return
        seen.add((function, key))
        function.cache_key  # noqa: B018 - hashed once here, and not in each child
        while len(running) >= most:
            running.discard(os.wait()[0])
        if child := os.fork():
            running.add(child)
            return
        try:
            kernel = compile_now(function, key, *args, **kwargs)
            CudaLauncher(kernel.src, kernel.metadata)  # Triton 3.6 builds one in C for each signature.
        finally:
            os._exit(0)

    JITFunction._do_compile = compile_later


def _choose_configs(config: int | None, winners: dict[str, int]) -> None:
    """As `tuning` does: the config that the judge names, or else the one that won at the task's shape."""

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        place = winners.get(tuner.base_fn.__name__, 0) if config is None else config
        chosen = tuner.configs[place % len(tuner.configs)]
        if chosen.pre_hook:
            chosen.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | chosen.all_kwargs())
        return tuner.fn.run(*args, **kwargs, **chosen.all_kwargs())

    Autotuner.run = run
