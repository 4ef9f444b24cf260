"""Count and disable the replays of CUDA graphs that hold the candidate's own kernels, in any language."""

from contextlib import nullcontext
from typing import Any

import torch

from kernel_contract.runner.authorship import Captured
from kernel_contract.runner.inline_cuda import Extensions
from kernel_contract.runner.launches import Launches


def install(launches: Launches, extensions: Extensions) -> None:
    graphs: Any = torch.cuda.CUDAGraph
    real_begin, real_end, real_replay = graphs.capture_begin, graphs.capture_end, graphs.replay

    def disable(disabled: bool) -> None:
        launches.disabled = disabled
        extensions.disable(disabled)

    def begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        real_begin(graph, *args, **kwargs)
        graph.before = launches.count + extensions.uncounted, launches.foreign, launches.disabled
        disable(False)  # The graph outlives this call.
        graph.operators = Captured().__enter__()

    def end(graph: Any) -> None:
        graph.operators.__exit__(None, None, None)
        count, foreign, disabled = graph.before
        graph.own, graph.mixed = launches.count + extensions.uncounted > count, launches.foreign > foreign
        disable(disabled)
        real_end(graph)

    def replay(graph: Any) -> None:
        launches.count += graph.own
        if launches.ledger:
            launches.ledger.replayed += graph.operators.costs
        if not graph.own:
            real_replay(graph)
        elif not launches.disabled:
            with nullcontext() if graph.mixed else launches.witnessed("graph"):  # Nothing tells whose a write is.
                real_replay(graph)

    graphs.capture_begin, graphs.capture_end, graphs.replay = begin, end, replay
