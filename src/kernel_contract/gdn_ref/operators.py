"""The same two passes as operators, which torch.compile keeps whole. An eager call is spared their dispatch.

An operator cannot give None, so an empty tensor stands for it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_contract.gdn_ref.configs import choose
from kernel_contract.gdn_ref.geometry import STEPS, measure
from kernel_contract.gdn_ref.launchers import width_of
from kernel_contract.gdn_ref.packing import new_tables
from kernel_contract.gdn_ref.recurrence import Options, run_backward, run_forward
from kernel_contract.gdn_ref.tiles import NOTE_SIZE

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? b, Tensor? w, Tensor? initial_state, Tensor? cu_seqlens, "
    "float scale, bool normalise, bool output_final_state, bool by_token"
)
_INPUTS, _RESULTS = 8, 8


def _filled(results: Sequence[Tensor | None], count: int, like: Tensor) -> list[Tensor]:
    return [like.new_empty(0) if x is None else x for x in (*results, *[None] * (count - len(results)))]


@torch.library.custom_op("gdn_ref::forward", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor[]")
def forward_operator(*given: Any) -> list[Tensor]:
    return _filled(run_forward(given[:_INPUTS], Options(*given[_INPUTS:])), _RESULTS, given[0])


@forward_operator.register_fake
def _forward_shapes(*given: Any) -> list[Tensor]:
    (q, _, v, g, b, _, _, cu_seqlens), options = given[:_INPUTS], Options(*given[_INPUTS:])
    geometry = measure(q, v, cu_seqlens)
    final = q.new_empty(geometry.state_shape, dtype=torch.float32) if options.output_final_state else None
    results = [v.new_empty(v.shape), final]
    if not options.by_token:
        config = choose(q, geometry, erases=b is not None, decay_width=width_of(g))
        p = q.new_empty((geometry.slots, STEPS, STEPS), dtype=config.dtype)
        results += p, None if b is None else torch.empty_like(p, dtype=config.inverse_dtype)
        results.append(q.new_empty(geometry.summary_shape, dtype=torch.float32) if geometry.parts > 1 else None)
        results.append(q.new_empty((geometry.slots, NOTE_SIZE.value), dtype=torch.float32))
        results += [] if cu_seqlens is None else new_tables(q, geometry)
    return _filled(results, _RESULTS, q)


@torch.library.custom_op(
    "gdn_ref::backward",
    mutates_args=(),
    schema=f"(Tensor[] kept, Tensor dout, Tensor dfinal, {_ARGUMENTS}) -> Tensor[]",
)
def backward_operator(kept: list[Tensor], dout: Tensor, dfinal: Tensor, *given: Any) -> list[Tensor]:
    inputs, options = given[:_INPUTS], Options(*given[_INPUTS:])
    *present, last = (None if x.dim() == 1 else x for x in (*kept, dfinal))
    return _filled(run_backward(inputs, present, dout, last, options), _INPUTS - 1, dout)


@backward_operator.register_fake
def _backward_shapes(kept: list[Tensor], dout: Tensor, dfinal: Tensor, *given: Any) -> list[Tensor]:
    return _filled([x if x is None else x.new_empty(x.shape) for x in given[: _INPUTS - 1]], _INPUTS - 1, dout)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.options = inputs[_INPUTS:]
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*inputs[:_INPUTS], *output[2:])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    found = backward_operator(list(saved[_INPUTS:]), *gradients[:2], *saved[:_INPUTS], *ctx.options)
    return *(None if x is None else dx for x, dx in zip(saved, found, strict=False)), *[None] * (1 + len(ctx.options))


forward_operator.register_autograd(_differentiate, setup_context=_keep)
