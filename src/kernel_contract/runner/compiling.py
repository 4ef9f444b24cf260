"""torch.compile in a candidate. It compiles for the shapes that are timed, and runs eagerly at the others.

A compilation takes seconds, and the probes have dozens of shapes. What Inductor writes is a library's work.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import trace_rules
from torch._functorch import config as autograd_config
from torch._inductor import config
from torch.utils._python_dispatch import _disable_current_modes

from kernel_contract.runner.launches import Launches, capturing


def install(launches: Launches) -> None:
    """While work is counted, the very graph that was compiled runs operator by operator, so that each is seen.

    So it does when the candidate captures a CUDA graph, whose replays are counted from what went into it.
    """
    config.use_static_cuda_launcher = False  # That would launch the candidate's own kernels unseen.
    autograd_config.donated_buffer = False  # That would forbid a second backward.
    torch._dynamo.config.recompile_limit = 64  # Flags and modes vary, and `fullgraph` raises at the limit.
    trace_rules.add("kernel_contract")  # After a graph break, it would compile the hooks.
    inductor: Any = torch._TorchCompileInductorWrapper
    real = inductor.__call__

    def compile_graph(backend: Any, module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        plain = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        compiled = real(backend, module, *args, **kwargs)

        def run(*arguments: Any) -> Any:
            if launches.ledger or capturing():
                return plain(*arguments)
            with _disable_current_modes():  # Its own graphs and tuning cannot bear guard bands.
                return compiled(*arguments)

        return run

    inductor.__call__ = compile_graph


def allow(new_code: bool) -> None:
    torch.compiler.set_stance("default" if new_code else "eager_on_recompile")
