"""The problem's own model, run at working precision, as the fp64 oracle, or with an honest kernel's noise."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernel_contract.core.tensors import held_tensors, leaves, run_model, set_math_policy
from kernel_contract.numerics.exactness import Exactness
from kernel_contract.numerics.noise import Noise, Widen
from kernel_contract.numerics.precision import Precision
from kernel_contract.tasks.task import Task

# In elements. Above this, fp64 copies would crowd out the candidate, and fp32 without TF32 stands in.
FP64_LIMIT = 1 << 28


@dataclass(frozen=True)
class Arguments:
    inputs: list[Any]
    cotangents: list[torch.Tensor | None]
    parameters: list[str]


class Reference:
    def __init__(self, task: Task, model: Any, precision: Precision, elements: int) -> None:
        self.model, self.precision, self._task = model, precision, task
        self._names_float32 = True
        self.wide_dtype = torch.float64 if elements <= FP64_LIMIT else precision.accumulator

    @contextmanager
    def _widened(self) -> Iterator[None]:
        """Swap the model's tensors in place. A copy of the model would share any closures with the original."""
        narrow = [(tensor, tensor.data) for _, tensor in held_tensors(self.model)]
        attributes = [(vars(module), vars(module).copy()) for module in self.model.modules()]
        try:
            for tensor, data in narrow:
                tensor.data = data.to(self.wide_dtype)
            yield
        finally:
            for tensor, data in narrow:
                tensor.data = data
            for current, saved in attributes:  # A model that stores a result must not keep a wide one.
                current.update(saved)

    def run(self, given: Arguments, *, timed: bool = False, repeatable: bool = False) -> list[torch.Tensor]:
        """Under the policy that the candidate's own PyTorch ops get."""
        tf32 = self.precision.allow_tf32
        set_math_policy(tf32_products=tf32 and timed, tf32_convolutions=tf32, repeatable=repeatable)
        inputs = tree_map_only(torch.Tensor, torch.clone, given.inputs) if self._task.may_mutate else given.inputs
        return [y.contiguous() for y in run_model(self.model, inputs, given.cotangents, given.parameters)]

    def run_wide(self, given: Arguments, noise: Noise | None = None) -> list[torch.Tensor]:
        def widen(x: torch.Tensor) -> torch.Tensor:
            dtype = self.wide_dtype if x.is_floating_point() else x.dtype
            return x.to(dtype, copy=noise is not None or self._task.may_mutate)

        set_math_policy(tf32_products=False, tf32_convolutions=False)
        inputs = tree_map_only(torch.Tensor, widen, given.inputs)
        if self._task.problem.contract.fused:
            return self._run_fused(replace(given, inputs=inputs), noise)
        if noise:
            for tensor in self._task.inputs.rounded(inputs):
                noise.jitter(tensor, self.precision.step)
        with self._widened(), noise or nullcontext(), Widen(self.wide_dtype):
            outputs = run_model(self.model, inputs, given.cotangents, given.parameters)
        return [y.contiguous() for y in outputs]

    def _run_fused(self, given: Arguments, noise: Noise | None) -> list[torch.Tensor]:
        """Noise in each step of a long recurrence would excuse a 16-bit state, so only its two ends get any."""
        cotangents = tree_map_only(torch.Tensor, lambda dy: dy.to(self.wide_dtype, copy=True), given.cotangents)
        if noise:
            for tensor in (*self._task.inputs.rounded(given.inputs), *leaves(cotangents)):
                noise.blur(tensor)
        widen = Widen(self.wide_dtype)  # It triples the time of many small operators, so it is dropped if idle.
        with self._widened(), widen if self._names_float32 else nullcontext():
            outputs = run_model(self.model, given.inputs, cotangents, given.parameters)
        self._names_float32 = widen.needed
        return [noise.blur(y.clone()).contiguous() if noise else y.contiguous() for y in outputs]

    def trace(self, given: Arguments) -> Exactness:
        with Exactness(self.precision) as trace:
            self.run(given)
        return trace
