"""Replay the functions that a reference checkpoints, in place of its whole call.

A loop over thousands of tokens takes seconds to record as one graph. Its pieces are alike, so one recording serves all.
"""

import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from kernel_contract.core.calls import Results, run_model
from kernel_contract.core.tensors import math_policy
from kernel_contract.judge.replays import Replays

_CHECKPOINTED = re.compile(r"\bcheckpoint[(,]\s*(\w+)\s*,")
_Replay = Callable[[Sequence[torch.Tensor | None]], Results]


def pieces_of(model: Any, source: str) -> list[Any]:
    """Checkpointing promises that they can run again. These also read nothing but their arguments."""
    scope = getattr(type(model).forward, "__globals__", {})
    named = {name: scope.get(name) for name in _CHECKPOINTED.findall(source)}
    own = [f for name, f in named.items() if inspect.isfunction(f) and f.__globals__ is scope and f.__name__ == name]
    return [f for f in own if not f.__closure__ and all(map(inspect.ismodule, _globals_read(f.__code__, scope)))]


def _globals_read(code: Any, scope: dict[str, Any]) -> Iterator[object]:
    yield from (scope[name] for name in code.co_names if name in scope)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _globals_read(inner, scope)


@contextmanager
def replayed(pieces: list[Any], replays: Replays) -> Iterator[None]:
    try:
        for piece in pieces:
            piece.__globals__[piece.__name__] = partial(_call, piece, replays)
        yield
    finally:
        for piece in pieces:
            piece.__globals__[piece.__name__] = piece


def _call(piece: Any, replays: Replays, /, *inputs: Any, **named: Any) -> Any:
    if named or not all(isinstance(x, torch.Tensor) for x in inputs):
        return piece(*inputs, **named)
    plain = [x.detach().contiguous() for x in inputs]
    about: Hashable = piece.__code__, math_policy()

    def replay(cotangents: Sequence[torch.Tensor | None]) -> Results:
        return replays.call(lambda both: run_model(piece, *both), [plain, list(cotangents)], about)

    found = replay([])
    if found.outline != [f"[{place}]" for place in range(len(found.outputs))]:  # It is no flat tuple of tensors.
        return piece(*inputs)
    return _Replayed.apply(replay, found, *inputs)


class _Replayed(torch.autograd.Function):
    """It saves no tensor with autograd, so a checkpoint around it has nothing to compute again."""

    @staticmethod
    def forward(ctx: Any, replay: _Replay, found: Results, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.replay, ctx.floats = replay, [x.is_floating_point() for x in inputs]
        ctx.set_materialize_grads(False)  # Zeros would turn an infinity into a NaN.
        return tuple(found.outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        gradients = iter(ctx.replay([dy if dy is None else dy.contiguous() for dy in cotangents]).gradients)
        return None, None, *(next(gradients) if is_float else None for is_float in ctx.floats)
