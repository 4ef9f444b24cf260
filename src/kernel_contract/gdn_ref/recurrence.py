"""The one autograd function behind every member. It keeps the inputs, P and T, and computes the states again."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernel_contract.gdn_ref.configs import choose
from kernel_contract.gdn_ref.decoding import decode
from kernel_contract.gdn_ref.geometry import Geometry, measure
from kernel_contract.gdn_ref.hopper.launchers import HopperLauncher, HopperScalarLauncher
from kernel_contract.gdn_ref.launchers import Launcher, Operands, Tensors, width_of
from kernel_contract.gdn_ref.packing import with_tables
from kernel_contract.gdn_ref.scalar_launchers import ScalarLauncher

Inputs = Sequence[Any]  # q, k, v, g, b, w, the initial state and cu_seqlens. All but the first three may be None.


class Options(NamedTuple):
    scale: float
    normalise: bool
    output_final_state: bool
    by_token: bool  # It then has no backward.


def _on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(x.device) if x.device.type == "cuda" else nullcontext()


def _contiguous(inputs: Inputs) -> Inputs:
    """And aligned, so that kernels can copy 16 bytes at a time."""
    whole = (x if x is None else x.contiguous() for x in inputs)
    return [x.clone() if x is not None and x.data_ptr() % 16 else x for x in whole]


def _operands(inputs: Inputs) -> Operands:
    q, k, v, g, b, w, initial_state, _ = _contiguous(inputs)
    return Operands(q, k, v, g, b, b if w is None else w, initial_state)


def _launcher(x: Operands, geometry: Geometry, options: Options, notes: Tensor | None = None) -> Launcher:
    config = choose(x.q, geometry, erases=x.b is not None, decay_width=width_of(x.g))
    by_channel, scalar = (HopperLauncher, HopperScalarLauncher) if config.gluon else (Launcher, ScalarLauncher)
    return (scalar if config.scalar else by_channel)(x, config, geometry, options.scale, options.normalise, notes)


def run_forward(inputs: Inputs, options: Options) -> Tensors:
    """The output and the final state, and then what the backward needs: P, T, summaries, notes and two tables."""
    x = _operands(inputs)
    with _on_device_of(x.q):
        geometry = with_tables(measure(x.q, x.v, inputs[-1]), inputs[-1], x.q)
        if options.by_token:
            return decode(x, geometry, options.scale, options.normalise, options.output_final_state)
        results = _launcher(x, geometry, options).forward(options.output_final_state)
    return *results, geometry.chunk_table, geometry.sequence_table


def run_backward(inputs: Inputs, kept: Inputs, dout: Tensor | None, dfinal: Tensor | None, options: Options) -> Tensors:
    """A gradient for each input but the last."""
    x, (p, t, summaries, notes, chunk_table, sequence_table) = _operands(inputs), kept
    geometry = measure(x.q, x.v, inputs[-1])._replace(chunk_table=chunk_table, sequence_table=sequence_table)
    dout, dfinal = _contiguous((torch.zeros_like(x.v) if dout is None else dout, dfinal))
    with _on_device_of(p):
        return _launcher(x, geometry, options, notes).backward((p, t), summaries, dout, dfinal)


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *inputs: Any) -> Tensors:
        inputs = tuple(_contiguous(inputs))  # Here, so that the backward makes no second copies.
        out, final, *kept = run_forward(inputs, options)
        ctx.options = options
        ctx.save_for_backward(*inputs, *kept)
        ctx.set_materialize_grads(False)
        return out, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> Tensors:
        saved = ctx.saved_tensors
        return None, *run_backward(saved[:8], saved[8:], dout, dfinal, ctx.options), None
