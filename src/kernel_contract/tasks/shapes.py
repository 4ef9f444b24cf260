"""Which shapes a problem accepts: change its sizes, and run it on meta tensors."""

import math
import re
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernel_contract.core.probe import Scalars, Shape
from kernel_contract.core.tensors import leaves
from kernel_contract.tasks.broadcasts import Broadcasts
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.sources import call_get_inputs

_META, _CPU = torch.device("meta"), torch.device("cpu")
# A smaller number that only shapes parameters is taken for a setting, such as kernel_size.
_SMALLEST_WIDTH = 16
# A reference that loops for longer is followed only at its start, where it would refuse a size.
_MAX_OPERATIONS, _FIRST_OPERATIONS = 4000, 40
_MAX_STEPS = 24


class _Results(TorchDispatchMode):
    """Counts the elements of the largest result, and of the most that are alive at once."""

    def __init__(self, operations: int) -> None:
        super().__init__()
        self.largest = self.peak = self._alive = 0
        self.broadcasts = Broadcasts()
        self._left = operations

    def add(self, elements: int) -> None:
        """A negative number takes them away."""
        self._alive += elements
        self.largest, self.peak = max(self.largest, elements), max(self.peak, self._alive)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._left -= 1
        if self._left < 0:
            raise OverflowError("too many operations to follow on meta tensors")
        kwargs = kwargs or {}
        if getattr(kwargs.get("device"), "type", None) == "cuda":  # A reference that names it would really run.
            kwargs = kwargs | {"device": _META}
        result = func(*args, **kwargs)
        self.broadcasts.note(func, args, result)
        if not func.is_view:
            for tensor in leaves(result):
                if func._schema.is_mutable:
                    self.largest = max(self.largest, tensor.numel())
                else:
                    self.add(tensor.numel())
                    weakref.finalize(tensor, self.add, -tensor.numel()).atexit = False
        return result


@dataclass(frozen=True)
class _Instance:
    inputs: list[Any]
    model: Any

    @property
    def input_shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in leaves(self.inputs)]

    @property
    def parameter_shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in self.model.parameters()]

    @property
    def has_empty(self) -> bool:
        return not all(size.numel() for size in self.input_shapes)

    def follow(self, operations: int) -> tuple[_Results, str | None]:
        """What the reference makes, and what stopped it."""
        results = _Results(operations)
        try:
            with torch.no_grad(), _META, results, warnings.catch_warnings(action="ignore"):
                outputs = leaves(self.model(*self.inputs))
        except OverflowError:
            return results, "too long"
        except Exception as error:
            return results, re.sub(r"\d+", "", repr(error))[:60]
        for output in outputs:
            if 0 in output.stride():  # A broadcast view, which the judge and a kernel both write out.
                results.add(output.numel())
        return results, None if all(output.numel() for output in outputs) else "an empty output"


@dataclass(frozen=True)
class _Extent:
    elements: int  # Inputs, parameters and the largest result together.
    largest: int  # One input or result.
    working: int  # The reference's intermediate results that are alive at once, beyond two of the largest.


class Shapes:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._extent: Callable[[Shape], _Extent | None] = cache(self._measure)
        self.only_broadcasts = cache(self._only_broadcasts)
        self._needs_values = False  # At its own shape.
        own = self._instantiate(())
        self.parameter_bytes = sum(tensor.nbytes for tensor in own.model.parameters())
        # If it reads values or loops at length, another shape is accepted when it gets as far.
        results, self._stop = own.follow(_MAX_OPERATIONS)
        self._broadcasts, self._has_empty = results.broadcasts, own.has_empty
        self._listed = [problem.literals | sizes for sizes in problem.contract.shapes]
        of_inputs, of_parameters = {}, {}
        self.of_inputs_alone: set[str] = set()
        for name, value in problem.literals.items():
            try:
                doubled = self._instantiate(((name, 2 * value),))
                if name in problem.contract.fixed or problem.hidden_from_candidate(((name, 2 * value),)):
                    continue
            except (Exception, SystemExit):
                continue
            if doubled.input_shapes != own.input_shapes:
                of_inputs[name] = value
                if doubled.parameter_shapes == own.parameter_shapes:
                    self.of_inputs_alone.add(name)
            elif doubled.parameter_shapes != own.parameter_shapes and value >= _SMALLEST_WIDTH:
                of_parameters[name] = value
        self.sizes = of_inputs | of_parameters
        self._step: Callable[[str], int] = cache(self._find_step)

    def _instantiate(self, shape: Shape) -> _Instance:
        def build(device: torch.device) -> Any:
            with device:
                return self._problem.build(shape)

        with warnings.catch_warnings(action="ignore"):
            flat, structure = self._cheaply(partial(call_get_inputs, self._problem, shape), shape)
            flat = [x.to(_META) if isinstance(x, torch.Tensor) else x for x in flat]
            return _Instance(tree_unflatten(flat, structure), self._cheaply(build, shape).to(_META))

    def _cheaply(self, make: Callable[[torch.device], Any], shape: Shape) -> Any:
        """On meta tensors, unless it may need real ones. To refuse a size on those takes seconds."""
        try:
            return make(_META)
        except Exception as error:
            self._needs_values |= not shape
            if not (self._needs_values or isinstance(error, NotImplementedError) or "meta" in str(error).lower()):
                raise
        return make(_CPU)

    def _follow(self, instance: _Instance) -> tuple[_Results, str | None]:
        return instance.follow(_FIRST_OPERATIONS if self._stop == "too long" else _MAX_OPERATIONS)

    def _only_broadcasts(self, shape: Shape, scalars: Scalars) -> bool:
        """Whether these arguments of `forward` break a tie with a size, as an offset past a table's end does."""
        if self.elements(shape) is None:
            return False
        instance, changes = self._instantiate(shape), dict(scalars)
        flat, structure = tree_flatten(instance.inputs)
        named = zip(self._problem.input_names(instance.inputs), flat, strict=True)
        inputs = tree_unflatten([changes.get(name, x) if type(x) is int else x for name, x in named], structure)
        return self._follow(_Instance(inputs, instance.model))[0].broadcasts.beyond(self._broadcasts)

    def _measure(self, shape: Shape) -> _Extent | None:
        if not self._problem.allows(shape):
            return None
        try:
            instance = self._instantiate(shape)
        except (Exception, SystemExit):
            return None
        results, stop = self._follow(instance)
        if stop not in (None, "too long", self._stop):
            return None
        unmeant = results.broadcasts.beyond(self._broadcasts) or (instance.has_empty and not self._has_empty)
        if unmeant and self._problem.literals | dict(shape) not in self._listed:
            return None
        result = 0 if self._stop or stop else results.largest
        inputs = [size.numel() for size in instance.input_shapes]
        elements = result + sum(inputs) + sum(size.numel() for size in instance.parameter_shapes)
        return _Extent(elements, max([result, *inputs]), max(results.peak - 2 * result, 0))

    def elements(self, shape: Shape) -> int | None:
        """Inputs, parameters and the largest result together. None if the reference refuses the shape."""
        return extent.elements if (extent := self._extent(shape)) else None

    def largest(self, shape: Shape) -> int:
        """The elements of the largest input or result."""
        return extent.largest if (extent := self._extent(shape)) else 0

    def working(self, shape: Shape) -> int:
        """The elements that the reference holds at once, beyond those of a chain of single operators."""
        return extent.working if (extent := self._extent(shape)) else 0

    def shape(self, values: dict[str, int]) -> Shape:
        return tuple((name, values[name]) for name, own in self.sizes.items() if values[name] != own)

    def values(self, shape: Shape) -> dict[str, int]:
        """Of the sizes that vary. A declared shape may set other numbers too."""
        return self.sizes | {name: size for name, size in shape if name in self.sizes}

    def change(self, shape: Shape, name: str, options: Iterable[int], limit: float = math.inf) -> Shape:
        """Give `name` the first option that is accepted. Sizes that were equal may have to move together."""
        values = self.values(shape)
        twins = [other for other in values if self.sizes[other] == self.sizes[name]]
        for value in options:
            for names in ([name], *([name, twin] for twin in twins[:4]), twins):
                changed = self.shape(values | dict.fromkeys(names, value))
                if (elements := self.elements(changed)) is not None:
                    if elements <= limit:
                        return changed
                    break
        return shape

    def _find_step(self, name: str) -> int:
        """The least by which this size can change. The reference is taken to want a multiple of it."""
        own = self.sizes[name]
        low = [factor for factor in range(1, math.isqrt(own) + 1) if not own % factor]
        for step in sorted({*low, *(own // factor for factor in low)})[:_MAX_STEPS]:
            if self.change((), name, [size for size in (own + step, own - step) if size]):
                return step
        return own

    def varies(self, name: str) -> bool:
        own, step = self.sizes[name], self._step(name)
        return bool(self.change((), name, [size for size in (own + step, own - step) if size]))

    def near(self, name: str, wanted: int, *, least: int = 1, most: float = math.inf) -> list[int]:
        """`wanted`, and then the nearest sizes within bounds that the reference may take in its place."""
        low, high = self._problem.contract.domain.get(name, (None, None))
        least, most, step = max(least, math.ceil(low or 1)), min(most, high or math.inf), self._step(name)
        wanted = int(min(max(wanted, least), most))
        multiples = (step * count for count in range(wanted // step - 1, wanted // step + 3)) if step > 1 else ()
        ordered = [wanted, *sorted(multiples, key=lambda size: abs(size - wanted))]
        return [size for size in dict.fromkeys(ordered) if least <= size <= most]

    def within(self, budget: int, only: str | None = None) -> Shape:
        """Halve the largest size until the problem fits. Halving keeps the alignment that kernels rely on."""
        shape: Shape = ()
        stuck: set[str] = set()
        while (self.elements(shape) or 0) > budget:
            values = {
                name: value
                for name, value in self.values(shape).items()
                if value // 2 >= self._problem.contract.reduced.get(name, 2)
                and name not in stuck
                and only in (None, name)
            }
            if not values:
                break
            name = max(values, key=values.__getitem__)
            limit = (self.elements(shape) or 0) - 1
            smaller = self.change(shape, name, [values[name] // 2], limit)
            if smaller == shape:
                smaller = self.change(shape, name, self.near(name, values[name] // 2, most=values[name] - 1), limit)
            if smaller == shape:
                stuck.add(name)
            shape = smaller
        return shape
