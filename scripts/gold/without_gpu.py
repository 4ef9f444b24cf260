"""Run gdn_ref on CPU tensors in the repaired interpreter, or compile it for a GPU that is not there.

Both patch Triton for the rest of the process.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import gluon_on_cpu
from triton.runtime.jit import JITFunction

from kernel_contract.runner.cpu import compiler, interpreter
from kernel_contract.runner.cpu.fake_cuda import FakeCuda
from kernel_contract.runner.launches import Launches


def as_if_on_gpu() -> AbstractContextManager[Any]:
    return FakeCuda(lambda frame: frame.f_globals.get("__name__") == "kernel_contract.gdn_ref.checks")


def interpret() -> Launches:
    launches = Launches()
    interpreter.install(launches, compile_too=False)
    gluon_on_cpu.install()
    return launches


def compile_only(capability: int, found: Callable[[Any], object]) -> None:
    """Each launch gives its compiled kernel to `found`, and computes nothing."""
    compiler.install(capability)
    real = JITFunction.run
    JITFunction.run = lambda *args, **options: found(real(*args, **options | {"warmup": True}))
