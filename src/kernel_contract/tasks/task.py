"""A problem made ready to judge on one device."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, get_args

import torch

from kernel_contract.core.brief import Brief
from kernel_contract.core.calls import run_model
from kernel_contract.core.errors import TooLarge, Unscorable, describe
from kernel_contract.core.landmarks import Landmarks
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Layout, Names, Probe, Scalars, Shape
from kernel_contract.core.tensors import dtype_name, leaves, seed_everything
from kernel_contract.core.verdict import Profile
from kernel_contract.tasks import library, resizing, scalars
from kernel_contract.tasks.inputs import Inputs
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.shapes import Shapes
from kernel_contract.tasks.sources import call_get_inputs
from kernel_contract.tasks.study import Study, study
from kernel_contract.tasks.variations import Variations, vary
from kernel_contract.work.costs import PRODUCTS, free_of_charge, kind_of

# In elements, counting inputs, parameters and the largest result.
GPU_BATTERY, CPU_BATTERY = 1 << 22, 1 << 16
CPU_FULL, CPU_MOST = 1 << 21, 1 << 27
_MOST_TO_TRY_ON_HOST, _CPU_DECLARED = 1 << 22, 1 << 18
_PAPER_DTYPES = ("float32", "float16", "bfloat16")
_CPU = torch.device("cpu")


def summarise(inputs: Any) -> str:
    return ", ".join(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in leaves(inputs))


class Task:
    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        profile: Profile,
        off_device: Callable[[], AbstractContextManager[Any]] = nullcontext,
        make_room: Callable[[Shapes, Shape], None] = lambda shapes, shape: None,
    ) -> None:
        """`off_device` is entered for long work on the host, which no timer should wait for.

        `make_room` is called before the reference first runs on the device.
        """
        self.off_device = off_device
        self.problem, self.device, self.profile = problem, device, profile
        self.on_gpu = device.type == "cuda"
        self.battery = GPU_BATTERY if self.on_gpu else CPU_BATTERY
        self.training = True
        self.plan = cache(self._plan)
        try:
            with off_device():
                self.shapes = Shapes(problem)
                self.modest = self.reduced(self.battery)
            if not self.on_gpu and (self.shapes.elements(self.modest) or 0) > CPU_MOST:
                raise TooLarge("the problem is too large for the CPU path, and its sizes cannot be reduced")
            make_room(self.shapes, self.modest)
            try:
                self.inputs, self.study = self._studied()
            except (AssertionError, ValueError):  # It refuses this size only once it has read a value.
                if not problem.contract.shapes:
                    raise
                self.modest = min(self.declared, key=lambda shape: self.shapes.elements(shape) or math.inf)
                self.inputs, self.study = self._studied()
        except Unscorable:
            raise
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise TooLarge(f"the problem does not fit in memory: {describe(error, 200)}") from None
        except (Exception, SystemExit) as error:
            raise Unscorable(f"the problem's reference fails: {describe(error)}") from error
        self.training, self.traits = self.study.training, self.study.traits
        try:
            self.free = free_of_charge(self.study.operators, library.allowed_ops(problem))
        except ValueError as error:
            raise Unscorable(f"the problem's contract is invalid: {error}") from None
        self.inputs.thresholds = self.traits.thresholds
        self.names = Names(self.inputs.tensor_names, self.study.output_names, self.inputs.source_names)
        # A fused attention operator leaves open which rows of a head a NaN reaches.
        self.spread = problem.contract.spread or 2 * self.traits.attends

    def reduced(self, budget: int) -> Shape:
        """A task whose sizes cannot change may still list a smaller shape."""
        if self.shapes.sizes:
            return self.shapes.within(budget)
        elements = {shape: count for shape in self.declared if (count := self.shapes.elements(shape))}
        fitting = [shape for shape in elements if elements[shape] <= budget]
        return (
            max(fitting, key=elements.__getitem__) if fitting else min(elements, key=elements.__getitem__, default=())
        )

    def _studied(self) -> tuple[Inputs, Study]:
        inputs, own = Inputs(self.problem, self.device, self.modest), Probe(self.modest, "own")
        return inputs, study(lambda seed: self.build(self.modest, None, seed), lambda: inputs.draw(own, 0))

    def build(self, shape: Shape, dtype: str | None, seed: int, changes: Scalars = ()) -> Any:
        """As KernelBench does it: on the CPU under a seed, then moved."""
        return self.place(self.build_on_host(shape, seed, changes), dtype)

    def build_on_host(self, shape: Shape, seed: int, changes: Scalars = ()) -> Any:
        args, kwargs = self.arguments(shape, seed, changes)
        seed_everything(seed)
        with self.off_device():
            return self.problem.module(shape).Model(*args, **kwargs)

    def place(self, model: Any, dtype: str | None) -> Any:
        model = model.to(self.device)
        if dtype:
            model.to(getattr(torch, dtype))
        return model if self.training else model.eval()

    def arguments(self, shape: Shape, seed: int, changes: Scalars = ()) -> tuple[list[Any], dict[str, Any]]:
        seed_everything(seed)
        return scalars.constructor_arguments(self.problem, shape, changes)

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
    def libraries(self) -> frozenset[str]:
        """The kinds of product that it has, and lets a candidate leave to a library."""
        return frozenset(map(kind_of, self.study.operators)).intersection(PRODUCTS, self.free)

    @property
    def footprint(self) -> int:
        """Bytes of inputs, parameters and the largest result, at the task's own shape."""
        return (self.shapes.elements(()) or 0) * self.inputs.dtype.itemsize

    def full_shape(self, shrink: int = 1) -> Shape:
        """The task's own shape, unless it is too large to interpret. `shrink` asks for less than usual."""
        elements = self.shapes.elements(()) or 0
        if self.on_gpu or (elements <= CPU_FULL and shrink == 1):
            return ()
        if shrink == 1 and self.affordable:
            return max(self.affordable, key=lambda shape: self.shapes.elements(shape) or 0)
        return self.reduced(min(elements, CPU_BATTERY) // shrink)

    @cached_property
    def _variations(self) -> Variations:
        shape = self.reduced(CPU_BATTERY)
        inputs = cache(lambda: Inputs(self.problem, _CPU, shape) if self.on_gpu else self.inputs)

        def run(changes: Scalars) -> list[torch.Tensor]:
            model, found = self.build_on_host(shape, 0, changes).train(self.training), []
            for values in ("medium", *["varied"] * self.inputs.has_integers):
                given = inputs().draw(Probe(shape, values, scalars=changes), 0)
                found += [y.double() for y in (*run_model(model, given).outputs, *leaves(given), *model.buffers())]
            return found

        try:
            own = scalars.variable(self.problem, self.shapes.sizes, shape, self.device)
        except (TypeError, ValueError):  # The constructor has no signature that its arguments fit.
            return Variations()
        if not own or (self.shapes.elements(shape) or 0) > _MOST_TO_TRY_ON_HOST:
            return vary(self.problem, own, None)
        with suppress(Exception):  # Now, so that its own arithmetic is not taken for the reference's.
            inputs()
        return vary(self.problem, own, run)

    def _plan(self, full: Shape, budget: int) -> Plan:
        shapes = self.shapes
        battery = full if (shapes.elements(full) or 0) <= budget else self.reduced(budget)
        small = resizing.small(shapes, battery)
        finest = min(self.dtypes, key=lambda name: torch.finfo(getattr(torch, name)).eps)
        narrow = [name for name in ("bfloat16", "float16") if name in self.dtypes]
        counts = any(type(value) is int for setting in self._variations.settings for _, value in setting)
        return Plan(
            on_gpu=self.on_gpu,
            profile=self.profile,
            traits=self.traits,
            full=full,
            battery=battery,
            small=small,
            odd=resizing.odd(shapes, battery),
            ones=resizing.ones(shapes, small),
            longer=resizing.longer(shapes, small, full, self._room(full, budget)),
            remainders=resizing.remainders(shapes, small, full, budget) if counts else (),
            other_dtypes=self.dtypes[1:],
            finest=(None,) if finest == self.dtypes[0] else (None, finest),
            narrow=tuple(None if name == self.dtypes[0] else name for name in narrow),
            scalars=self._variations.settings,
            extremes=self._variations.extremes,
            call_scalars=tuple(
                pair for setting in self._variations.settings[:1] for pair in setting if pair[0] in self.inputs.names
            ),
            backward=self.backward,
            has_parameters=self.study.has_weights,
            has_buffers=bool(self.study.state),
            has_integers=self.inputs.has_integers,
            has_borders=self.inputs.has_borders,
            has_masks=self.inputs.has_masks,
            training=self.training,
            sources=self.inputs.source_ranks,
            inputs=self.study.input_ranks,
            outputs=self.study.output_ranks,
            layouts=self._layouts,
            declared=tuple(shape for shape in self.affordable if shape != full),
        )

    @property
    def _layouts(self) -> tuple[Layout, ...]:
        contract = self.problem.contract
        allowed = {*(get_args(Layout) if contract.layouts is None else contract.layouts), "offset"}
        aligned = contract.alignment or self.profile == "deployment"
        return tuple(way for way in get_args(Layout) if way in allowed and not (aligned and way == "offset"))

    @cached_property
    def declared(self) -> tuple[Shape, ...]:
        """The shapes that it is for, its own first."""
        own = self.problem.literals
        each = [own | sizes for sizes in ({}, *self.problem.contract.shapes)]
        shapes = [tuple((name, size) for name, size in sizes.items() if size != own[name]) for sizes in each]
        return tuple(dict.fromkeys(shapes))

    @property
    def affordable(self) -> list[Shape]:
        """Among those. The interpreter takes seconds for each."""
        return [
            shape for shape in self.declared if self.on_gpu or 0 < (self.shapes.elements(shape) or 0) <= _CPU_DECLARED
        ]

    def _room(self, full: Shape, budget: int) -> int:
        """Elements for a probe that runs while the judge holds little memory."""
        return 8 * max(budget, 0 if self.on_gpu else self.shapes.elements(full) or 0)

    def guide(self, plan: Plan, marks: Landmarks, grid_height: int) -> Plan:
        """Add the shapes at which one candidate may go wrong."""
        shapes, own = self.shapes, self.shapes.elements(plan.full) or 0
        room = most = self._room(plan.full, self.battery)
        stretched: list[Shape] = []
        scaled, fixed = plan.full, 0
        if self.on_gpu:
            if (least := shapes.elements(self.modest) or 0) > self.battery:
                scaled, fixed = self.modest, least  # Weights fill the budget, so it has only a few tokens.
            # The judge, the arena and the runner each hold a copy, and the comparison needs as much again.
            fits = torch.cuda.get_device_properties(self.device).total_memory // 4 // self.inputs.dtype.itemsize
            most = min(max(room, (resizing.REACH + 1) * own), fits)
            short = resizing.short_of_reach(shapes, plan.full, plan.longer)
            stretched = [
                resizing.longest(shapes, name, plan.small, plan.full, min(most, fixed + (1 << 28))) for name in short
            ]
        known = (plan.full, plan.battery, plan.small, plan.odd, plan.ones, *plan.longer)
        guided = resizing.guided(shapes, marks, plan.small, plan.full, fixed + room // 4)
        special = [resizing.equal(shapes, plan.small)] if marks.equal else []
        if marks.one:
            special += resizing.each_at_one(shapes, plan.odd)
            special += resizing.each_alone(shapes, plan.ones, plan.full, fixed + room // 4)
        vast = (*stretched, *resizing.vast(shapes, marks, grid_height * self.on_gpu, plan.full, most))
        return replace(
            plan,
            longer=tuple(
                dict.fromkeys(plan.longer + resizing.spanning(shapes, marks, plan.small, scaled, fixed + room))
            ),
            guided=tuple(shape for shape in (*plan.guided, *guided, *special) if shape not in known),
            aligned=tuple(shape for shape in guided if resizing.aligned(shapes, marks, shape))[:2],
            vast=tuple(shape for shape in dict.fromkeys(vast) if shape not in (*known, *guided)),
            special_at_full=resizing.differs_at_full(shapes, marks, plan.battery, plan.full),
        )

    def brief(self, *, tf32: bool) -> Brief:
        contract = self.problem.contract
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
            domain=contract.domain,
            on_gpu=self.on_gpu,
            allowed_ops=tuple(name for name in self.free if name != "copy"),
            profile=self.profile,
            layouts=self._layouts,
            alignment=contract.alignment,
            multiple_of=contract.multiple_of,
            more_shapes=bool(contract.shapes),
        )
