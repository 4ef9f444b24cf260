"""The one autograd function behind every member. It keeps the inputs, P and T, and computes the states again."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from kernel_contract.gdn_ref.configs import choose
from kernel_contract.gdn_ref.geometry import Geometry
from kernel_contract.gdn_ref.launchers import Launcher, Operands, width_of
from kernel_contract.gdn_ref.scalar_launchers import ScalarLauncher


def _on_device_of(x: torch.Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(x.device) if x.device.type == "cuda" else nullcontext()


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, geometry: Geometry, scale: float, normalise: bool, output_final_state: bool, *inputs: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        q, k, v, g, b, w, initial_state = (None if x is None else x.contiguous() for x in inputs)
        assert q is not None and k is not None and v is not None
        operands = Operands(q, k, v, g, b, b if w is None else w, initial_state)
        config = choose(q, geometry, erases=b is not None, decay_width=width_of(g))
        ctx.launcher, ctx.settings = ScalarLauncher if config.scalar else Launcher, (config, geometry, scale, normalise)
        with _on_device_of(q):
            out, final, pairs = ctx.launcher(operands, *ctx.settings).forward(output_final_state)
        ctx.save_for_backward(*pairs, *operands)
        ctx.set_materialize_grads(False)
        return out, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: torch.Tensor | None, dfinal: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        p, t, *saved = ctx.saved_tensors
        operands = Operands(*saved)
        dout = torch.zeros_like(operands.v) if dout is None else dout.contiguous()
        dfinal = None if dfinal is None else dfinal.contiguous()
        with _on_device_of(p):
            return None, None, None, None, *ctx.launcher(operands, *ctx.settings).backward((p, t), dout, dfinal)
