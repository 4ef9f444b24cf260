"""Every case of one task under one seed. Rollouts that share the seed share this object, and so its results."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from kernel_contract.core.errors import about_memory, describe
from kernel_contract.core.probe import Probe, Shape
from kernel_contract.core.tensors import held_tensors, seed_everything
from kernel_contract.judge import parameters
from kernel_contract.judge.case import Case
from kernel_contract.judge.reference import Arguments, Reference
from kernel_contract.numerics.precision import MULTIPLE, Precision
from kernel_contract.tasks.inputs import lay_out
from kernel_contract.tasks.task import Task

_MAX_CACHED_CASE_BYTES = 512 << 20


class Dropped(Exception):
    """The reference itself fails this probe, so it can convict nobody."""


class Oracle:
    def __init__(
        self,
        task: Task,
        seed: int,
        *,
        tf32: bool,
        screen: "Oracle | None" = None,
        avoid: frozenset[Probe] = frozenset(),
        scale: float = 1.0,
    ) -> None:
        """With `screen`, an oracle on the CPU tries each kind of probe first, to avoid a device-side assertion.

        Probes in `avoid` are dropped. `scale` multiplies every tolerance.
        """
        self.fatal: list[Probe] = []  # The probe on which the reference has lost the CUDA context.
        self._avoid = avoid
        self._multiple = MULTIPLE * scale
        self.task, self._seed, self._tf32, self._screen = task, seed, tf32, screen
        # The runner is told this seed, so it must say nothing about the others.
        self.build_seed = self._derive("build")
        self._references: dict[tuple[Shape, str | None, parameters.Groups], Reference] = {}
        self._cases: dict[tuple[Probe, parameters.Groups, tuple[str, ...]], Case] = {}
        self._on_host: dict[Shape, Any] = {}

    def _derive(self, *labels: object) -> int:
        return int.from_bytes(hashlib.sha256(repr((self._seed, *labels)).encode()).digest()[:7])

    @property
    def nbytes(self) -> int:
        models = sum(x.nbytes for reference in self._references.values() for _, x in held_tensors(reference.model))
        return models + sum(case.nbytes for case in self._cases.values())

    def forget_cases(self) -> None:
        self._cases.clear()

    def shed(self, nbytes: int) -> int:
        """Drop the cases that were used longest ago until `nbytes` are free. Gives what is still to be freed."""
        while nbytes > 0 and self._cases:
            nbytes -= self._cases.pop(next(iter(self._cases))).nbytes
        return nbytes

    @contextmanager
    def built_ahead(self) -> Iterator[None]:
        """Build the full-size model on the host now. That takes seconds for each GB, and needs no share of the GPU."""
        shape = self.task.full_shape()
        if (shape, None, ()) not in self._references:
            with suppress(Exception):  # The first probe builds it again, and reports the failure.
                self._on_host[shape] = self.task.build_on_host(shape, self.build_seed)
        try:
            yield
        finally:
            self._on_host.clear()

    def fresh_model(self, probe: Probe) -> Any:
        if probe.shape in self._on_host:
            return self.task.place(self._on_host.pop(probe.shape), probe.dtype)
        return self.task.build(probe.shape, probe.dtype, self.build_seed)

    def _reference(self, probe: Probe, groups: parameters.Groups) -> Reference:
        key = (probe.shape, probe.dtype, groups)
        if key not in self._references:
            model = self.fresh_model(probe)
            seed_everything(self._derive("parameters"))
            parameters.randomise(model, groups)
            dtype = getattr(torch, probe.dtype) if probe.dtype else self.task.inputs.dtype
            precision = Precision(dtype, self._tf32, self._multiple)
            self._references[key] = Reference(self.task, model, precision, self.task.shapes.elements(probe.shape) or 0)
        return self._references[key]

    def draw(
        self, probe: Probe, groups: parameters.Groups = (), gradients: tuple[str, ...] = (), *, timed: bool = False
    ) -> Case:
        """A new case whose reference has not run yet."""
        reference, seed = self._reference(probe, groups), self._derive(probe.shape, probe.values, probe.trial)

        def arguments(instead_of_poison: float | None = None) -> Arguments:
            inputs = self.task.inputs.draw(probe, seed, instead_of_poison)
            if not (probe.backward or self.task.training_step):
                return Arguments(inputs, [], [])
            outputs = reference.run(Arguments(inputs, [], []))
            drawn = (torch.randn_like(y) if y.is_floating_point() else None for y in outputs)
            return Arguments(inputs, [lay_out(dy, probe.layout) for dy in drawn], [*gradients])

        return Case(self.task, probe, reference, arguments(), arguments, timed=timed)

    def case(self, probe: Probe, groups: parameters.Groups = (), gradients: tuple[str, ...] = ()) -> Case:
        probe = probe.but(edge=None)  # Where a tensor lies changes no value.
        key = (probe, groups, gradients)
        if key in self._cases:
            self._cases[key] = self._cases.pop(key)
            return self._cases[key]
        if probe in self._avoid:
            raise Dropped("the reference faults on it")
        if self._screen and (probe.values != "own" or probe.poison):
            self._screen.case(probe.but(shape=self._screen.task.modest, dtype=None, random_parameters=False))
        try:
            case = self.draw(probe, groups, gradients)
            reason = case.says_nothing()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if about_memory(str(error)):
                raise MemoryError(str(error)) from None
            if self.task.on_gpu:
                self.fatal = [probe]
                torch.cuda.synchronize()  # Raises if the context is lost, and the next judge avoids this probe.
                self.fatal = []
            reason = f"the reference fails on it: {describe(error, 200)}"
        if reason:
            raise Dropped(reason)
        if case.nbytes <= _MAX_CACHED_CASE_BYTES:
            self._cases[key] = case
        return case

    def expected(self, probe: Probe) -> list[torch.Tensor]:
        """The reference's outputs, or none if the probe is dropped."""
        try:
            return self.case(probe).expected
        except Dropped:
            return []
