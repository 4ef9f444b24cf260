"""The problem's own model, run at working precision, as the fp64 oracle, or with an honest kernel's noise."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

from kernel_contract.core.calls import Results, Script, run_model
from kernel_contract.core.errors import about_memory
from kernel_contract.core.held import held_tensors
from kernel_contract.core.probe import Parameters
from kernel_contract.core.tensors import is_real, leaves, math_policy, set_math_policy
from kernel_contract.judge.pieces import pieces_of, replayed
from kernel_contract.judge.replays import Replays
from kernel_contract.numerics.exactness import Exactness, Inexact
from kernel_contract.numerics.noise import Noise, Widen
from kernel_contract.numerics.precision import Precision
from kernel_contract.numerics.traits import Survey
from kernel_contract.tasks.task import Task
from kernel_contract.tasks.weights import Weights

# In elements. Above this, fp64 copies would crowd out the candidate, and fp32 without TF32 stands in.
FP64_LIMIT = 1 << 28
_LEAST_WITHOUT_FP64, _TIMES_THE_REDUCED = 1 << 25, 8


def needs_fp64(task: Task, elements: int, *, tf32: bool) -> bool:
    """If products may use TF32, fp32 is already 8,192 times finer. That spares memory and time at full size."""
    coarse = tf32 and task.on_gpu and task.traits.products and not task.problem.contract.fused
    most = max(_LEAST_WITHOUT_FP64, _TIMES_THE_REDUCED * (task.shapes.elements(task.modest) or 0))
    return elements <= FP64_LIMIT and not (coarse and elements > most)


@dataclass(frozen=True)
class Arguments:
    inputs: list[Any]
    cotangents: list[torch.Tensor | None] = field(default_factory=list)
    script: Script = field(default_factory=Script)
    parameters: Parameters = "own"


@dataclass
class Shortcuts:
    """What spares a fused reference's long loop, at any shape."""

    replays: Replays = field(default_factory=Replays)
    names_float32: bool = True


class Reference:
    def __init__(
        self,
        task: Task,
        model: Any,
        weights: Weights,
        precision: Precision,
        elements: int,
        shortcuts: Shortcuts,
        alike: Hashable,
    ) -> None:
        """References that are `alike` have models that differ in dtype at most."""
        self.model, self.weights, self.precision, self._task = model, weights, precision, task
        self._shortcuts, self._alike = shortcuts, alike
        self._outputs_like: dict[bool, list[torch.Tensor]] = {}
        self._casts_inside = False
        pure = not task.study.written and not any(True for _ in held_tensors(model))
        self._replayable = task.on_gpu and task.problem.contract.fused and pure
        self._pieces = pieces_of(model, task.problem.source) if task.problem.contract.fused and pure else []
        self.in_pieces = bool(self._pieces)
        self.wide_dtype = torch.float64 if needs_fp64(task, elements, tf32=precision.tf32) else precision.accumulator

    @contextmanager
    def _holding(self, parameters: Parameters, dtype: torch.dtype | None) -> Iterator[None]:
        """Swap the model's tensors in place, and leave no trace. A copy would share any closures with the original."""
        held = [(name, tensor, tensor.data) for name, tensor in held_tensors(self.model)]
        tables = [(each, each.copy()) for module in self.model.modules() for each in (vars(module), module._buffers)]
        values, state = self.weights.values(parameters), self._task.study.state
        try:
            for name, tensor, data in held:
                wanted = dtype if dtype and is_real(data) else data.dtype
                tensor.data = values.get(name, data).to(wanted, copy=name in state)
            yield
        finally:
            for _, tensor, data in held:
                tensor.data = data
            for current, saved in tables:
                current.clear()
                current.update(saved)

    def _call(self, given: Arguments) -> Results:
        if self._replayable and not _get_current_dispatch_mode():
            if self._pieces:
                with replayed(self._pieces, self._shortcuts.replays):
                    return run_model(self.model, given.inputs, given.cotangents, given.script)
            return self._shortcuts.replays.call(
                lambda both: run_model(self.model, both[0], both[1], given.script),
                [given.inputs, given.cotangents],
                (self._alike, given.script, math_policy()),
            )
        results = run_model(self.model, given.inputs, given.cotangents, given.script)
        tensors = leaves(given.inputs)
        return replace(results, written=[tensors[place] for place in self._task.study.written])

    @contextmanager
    def prepared(
        self, given: Arguments, *, tf32_products: bool = False, repeatable: bool = False
    ) -> Iterator[Arguments]:
        """Within it, the model may be called once on the arguments that it gives."""
        tf32 = self.precision.allow_tf32
        set_math_policy(tf32_products=tf32 and tf32_products, tf32_convolutions=tf32, repeatable=repeatable)
        if self._task.study.written:
            given = replace(given, inputs=tree_map_only(torch.Tensor, torch.clone, given.inputs))
        with self._holding(given.parameters, None):
            yield given

    def results(self, given: Arguments, **policy: bool) -> Results:
        with self.prepared(given, **policy) as ready:
            return self._call(ready)

    def outputs_like(self, given: Arguments) -> list[torch.Tensor]:
        """As meta tensors. Every probe of a training step needs them, so there the first forward serves for all."""
        mode, task = given.script.evaluating, self._task
        if mode not in self._outputs_like or task.study.ragged or not task.training_step:
            self._outputs_like[mode] = [torch.empty_like(y, device="meta") for y in self.results(given).outputs]
        return self._outputs_like[mode]

    def run(self, given: Arguments, **policy: bool) -> list[torch.Tensor]:
        return [y.contiguous() for y in self.results(given, **policy).tensors]

    def run_wide(self, given: Arguments, noise: Noise | None = None, *, in_place: bool = False) -> list[torch.Tensor]:
        """With `in_place`, the noise may stay in the inputs."""
        copy = (noise is not None and not in_place) or bool(self._task.study.written)
        try:
            return self._run_wide(given, noise, copy)
        except RuntimeError as error:
            if self._casts_inside or about_memory(str(error)):
                raise
        # It casts a value to 16 bits, and then passes it to an operator beside one that is now wider.
        self._casts_inside = self._shortcuts.names_float32 = True
        return self._run_wide(given, noise, copy)

    def _run_wide(self, given: Arguments, noise: Noise | None, copy: bool) -> list[torch.Tensor]:
        def widen(x: torch.Tensor) -> torch.Tensor:
            dtype = self.wide_dtype if is_real(x) else x.dtype
            return x.to(dtype, copy=copy)

        set_math_policy(tf32_products=False, tf32_convolutions=False)
        given = replace(given, inputs=tree_map_only(torch.Tensor, widen, given.inputs))
        if self._task.problem.contract.fused:
            return self._run_fused(given, noise)
        if noise and not noise.exact:
            for tensor in self._task.inputs.rounded(given.inputs):
                noise.jitter(tensor, noise.precision.step)
        wide = Widen(self.wide_dtype, after_casts=self._casts_inside)
        with self._holding(given.parameters, self.wide_dtype), noise or nullcontext(), wide:
            results = self._call(given)
        return [y.contiguous() for y in results.tensors]

    def _run_fused(self, given: Arguments, noise: Noise | None) -> list[torch.Tensor]:
        """Noise in each step of a long recurrence would excuse a 16-bit state, so only its two ends get any."""
        cotangents = tree_map_only(torch.Tensor, lambda dy: dy.to(self.wide_dtype, copy=True), given.cotangents)
        if noise:
            for tensor in (*self._task.inputs.rounded(given.inputs), *leaves(cotangents)):
                noise.blur(tensor)
        # It triples the time of many small operators, so it is dropped if idle.
        widen = Widen(self.wide_dtype, after_casts=self._casts_inside)
        mode = widen if self._shortcuts.names_float32 else nullcontext()
        with self._holding(given.parameters, self.wide_dtype), mode:
            results = self._call(replace(given, cotangents=cotangents))
        self._shortcuts.names_float32 = widen.needed
        return [noise.blur(y.clone()).contiguous() if noise else y.contiguous() for y in results.tensors]

    def is_exact(self, given: Arguments) -> bool:
        with suppress(Inexact), Exactness(self.precision) as trace:
            self.results(given)
        return trace.exact

    def survey(self, given: Arguments) -> Survey:
        with Survey() as survey:
            self.results(given)
        return survey
