"""A problem made ready to judge on one device."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from kernel_contract.core.errors import RandomReference, TooLarge, Unscorable, describe
from kernel_contract.core.probe import Brief, Plan, Probe, Shape
from kernel_contract.core.tensors import dtype_name, held_tensors, leaves, run_model, seed_everything
from kernel_contract.core.verdict import Profile
from kernel_contract.numerics.exactness import Exactness
from kernel_contract.numerics.precision import Precision
from kernel_contract.tasks.inputs import Inputs, call_get_inputs
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.shapes import Shapes

# In elements, counting inputs, parameters and the largest result.
GPU_BATTERY, CPU_BATTERY = 1 << 22, 1 << 16
CPU_FULL, CPU_MOST = 1 << 21, 1 << 27
_PAPER_DTYPES = ("float32", "float16", "bfloat16")


def summarise(inputs: Any) -> str:
    return ", ".join(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in leaves(inputs))


class Task:
    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        profile: Profile,
        off_device: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """`off_device` is entered while a model is built on the host."""
        self._off_device = off_device
        self.problem, self.device, self.profile = problem, device, profile
        self.on_gpu = device.type == "cuda"
        self.battery = GPU_BATTERY if self.on_gpu else CPU_BATTERY
        self.training = True
        self.plan = cache(self._plan)
        try:
            self.shapes = Shapes(problem)
            self.modest = self.shapes.within(self.battery)
            if not self.on_gpu and (self.shapes.elements(self.modest) or 0) > CPU_MOST:
                raise TooLarge("the problem is too large for the CPU path, and its sizes cannot be reduced")
            self.inputs = Inputs(problem, device, self.modest)
            self._study_reference()
        except Unscorable:
            raise
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise TooLarge(f"the problem does not fit in memory: {describe(error, 200)}") from None
        except (Exception, SystemExit) as error:
            raise Unscorable(f"the problem's reference fails: {describe(error)}") from error

    def build(self, shape: Shape, dtype: str | None, seed: int) -> Any:
        """As KernelBench does it: on the CPU under a seed, then moved."""
        return self.place(self.build_on_host(shape, seed), dtype)

    def build_on_host(self, shape: Shape, seed: int) -> Any:
        args, kwargs = self.arguments(shape, seed)
        seed_everything(seed)
        with self._off_device():
            return self.problem.module(shape).Model(*args, **kwargs)

    def place(self, model: Any, dtype: str | None) -> Any:
        model = model.to(self.device)
        if dtype:
            model.to(getattr(torch, dtype))
        return model if self.training else model.eval()

    def arguments(self, shape: Shape, seed: int) -> tuple[list[Any], dict[str, Any]]:
        seed_everything(seed)
        return self.problem.arguments(shape)

    def _study_reference(self) -> None:
        model = self.build(self.modest, None, 0)

        def run(seed: int) -> list[torch.Tensor]:
            inputs = self.inputs.draw(Probe(self.modest, "own"), 0)
            seed_everything(seed)
            return run_model(model, inputs, [], [])

        def repeats() -> bool:
            pairs = zip(run(1), run(2), strict=True)
            # Atomics inside PyTorch move the last bits; randomness moves far more.
            return all(
                torch.allclose(a.double(), b.double(), 0, _noise_floor(a), equal_nan=True)
                for a, b in pairs
                if a.numel()
            )

        if not repeats():
            self.training = False
            model.eval()
            if not repeats():
                raise RandomReference(
                    "the problem's reference gives different results for the same inputs, even in eval mode"
                )
        self._has_parameters = any(True for _ in held_tensors(model))
        arguments = self.inputs.draw(Probe(self.modest, "own"), 0)
        inputs = leaves(arguments)
        self._tensors = len(inputs)
        versions = [tensor._version for tensor in inputs]
        with Exactness(Precision(self.inputs.dtype, allow_tf32=True)) as trace:
            outputs = run_model(model, arguments, [], [])
        if not outputs:
            raise Unscorable("the problem's reference returns no tensor")
        if any(tensor.is_complex() for tensor in inputs + outputs):
            raise Unscorable("the problem has complex inputs or outputs, which are not supported")
        self._reduces, self.products = trace.reduces, trace.products
        storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        self.may_alias = any(tensor.untyped_storage().data_ptr() in storages for tensor in outputs)
        self.may_mutate = versions != [tensor._version for tensor in inputs]

    @property
    def dtypes(self) -> tuple[str, ...]:
        declared = _PAPER_DTYPES if self.profile == "paper" else self.problem.contract.dtypes
        return tuple(dict.fromkeys((dtype_name(self.inputs.dtype), *declared)))

    @property
    def backward(self) -> bool:
        return self.problem.contract.backward and self.profile != "paper"

    @property
    def training_step(self) -> bool:
        return self.backward and self.problem.contract.training_step

    @property
    def footprint(self) -> int:
        """Bytes of inputs, parameters and the largest result, at the task's own shape."""
        return (self.shapes.elements(()) or 0) * self.inputs.dtype.itemsize

    def full_shape(self, shrink: int = 1) -> Shape:
        """The task's own shape, unless it is too large to interpret. `shrink` asks for less than usual."""
        elements = self.shapes.elements(()) or 0
        if self.on_gpu or (elements <= CPU_FULL and shrink == 1):
            return ()
        return self.shapes.within(min(elements, CPU_BATTERY) // shrink)

    def _plan(self, full: Shape, budget: int) -> Plan:
        shapes = self.shapes
        battery = full if (shapes.elements(full) or 0) <= budget else shapes.within(budget)
        small = shapes.small(battery)
        room = 8 * max(budget, 0 if self.on_gpu else shapes.elements(full) or 0)
        finest = min(self.dtypes, key=lambda name: torch.finfo(getattr(torch, name)).eps)
        return Plan(
            on_gpu=self.on_gpu,
            profile=self.profile,
            full=full,
            battery=battery,
            small=small,
            odd=tuple(dict.fromkeys((small, shapes.odd(battery), battery, shapes.ones(small)))),
            longer=shapes.longer(small, full, room),
            other_dtypes=self.dtypes[1:],
            backward=self.backward,
            reduces=self._reduces,
            has_parameters=self._has_parameters,
            sources=self.inputs.sources,
            tensors=self._tensors,
            finest=(None,) if finest == self.dtypes[0] else (None, finest),
        )

    def brief(self, *, tf32: bool) -> Brief:
        try:
            inputs = summarise(call_get_inputs(self.problem, (), torch.device("meta"))[0])
        except Exception:
            inputs = "as get_inputs makes them"
        return Brief(
            name=self.problem.name,
            source=self.problem.source,
            inputs=inputs,
            sizes=self.shapes.sizes,
            dtypes=self.dtypes,
            backward=self.backward,
            training=self.training,
            training_step=self.training_step,
            tf32=tf32,
            domain=self.problem.contract.domain,
            on_gpu=self.on_gpu,
        )


def _noise_floor(tensor: torch.Tensor) -> float:
    if not tensor.is_floating_point():
        return 0.0
    scale = float(tensor.double().nan_to_num(0, 0, 0).abs().max())
    return scale * math.sqrt(torch.finfo(tensor.dtype).eps) / 4
