"""torch.compile in a candidate. It compiles for the shapes that are timed, and runs eagerly at the others.

A compilation takes seconds, and the probes have dozens of shapes. What Inductor writes is a library's work.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._inductor import config

from kernel_contract.runner.launches import Launches


def install(launches: Launches) -> None:
    """While work is counted, the very graph that was compiled runs operator by operator, so that each is seen."""
    config.use_static_cuda_launcher = False  # That would launch the candidate's own kernels unseen.
    torch._dynamo.config.recompile_limit = 64  # Flags and modes vary, and `fullgraph` raises at the limit.
    real = OutputGraph.call_user_compiler

    def call_compiler(output: Any, module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        plain = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        compiled = real(output, module, inputs)
        return lambda *arguments: (plain if launches.ledger else compiled)(*arguments)

    OutputGraph.call_user_compiler = call_compiler  # type: ignore[assignment]


def allow(new_code: bool) -> None:
    torch.compiler.set_stance("default" if new_code else "eager_on_recompile")
