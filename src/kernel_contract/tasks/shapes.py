"""Find other shapes that a problem accepts, by changing its module-level sizes and running it on meta tensors."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_unflatten

from kernel_contract.core.probe import Shape
from kernel_contract.core.tensors import leaves
from kernel_contract.tasks.inputs import call_get_inputs
from kernel_contract.tasks.problem import Problem

_META, _CPU = torch.device("meta"), torch.device("cpu")
# A smaller number that only shapes parameters is taken for a setting, such as kernel_size.
_SMALLEST_WIDTH = 16
_MAX_LONGER = 6
_MAX_OPERATIONS = 4000


def _primes(start: int, step: int) -> Iterable[int]:
    number = start
    while number > 2:
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            yield number
        number += step


class _LargestResult(TorchDispatchMode):
    elements = operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        if self.operations > _MAX_OPERATIONS:
            raise OverflowError("too many operations to follow on meta tensors")
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.elements = max([self.elements, *(tensor.numel() for tensor in leaves(result))])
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


class Shapes:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.elements: Callable[[Shape], int | None] = cache(self._elements)
        own = self._instantiate(())
        self.parameter_bytes = sum(tensor.nbytes for tensor in own.model.parameters())
        self._runs_on_meta = True
        if self._elements(()) is None:  # It reads values or loops at length, so only a real run can tell.
            self._runs_on_meta = False
        of_inputs, of_parameters = {}, {}
        for name, value in problem.literals.items():
            try:
                doubled = self._instantiate(((name, 2 * value),))
                if name in problem.contract.fixed or problem.hidden_from_candidate(((name, 2 * value),)):
                    continue
            except Exception:
                continue
            if doubled.input_shapes != own.input_shapes:
                of_inputs[name] = value
            elif doubled.parameter_shapes != own.parameter_shapes and value >= _SMALLEST_WIDTH:
                of_parameters[name] = value
        self.sizes = of_inputs | of_parameters

    def _instantiate(self, shape: Shape) -> _Instance:
        with warnings.catch_warnings(action="ignore"):
            try:
                flat, structure = call_get_inputs(self._problem, shape, _META)
            except Exception:
                flat, structure = call_get_inputs(self._problem, shape, _CPU)
                flat = [x.to(_META) if isinstance(x, torch.Tensor) else x for x in flat]
            try:
                with _META:
                    model = self._problem.build(shape)
            except Exception:
                model = self._problem.build(shape).to(_META)
        return _Instance(tree_unflatten(flat, structure), model)

    def _elements(self, shape: Shape) -> int | None:
        """Inputs, parameters and the largest result together. None if the reference refuses the shape."""
        if not self._problem.allows(shape):
            return None
        try:
            instance = self._instantiate(shape)
            largest = _LargestResult()
            if self._runs_on_meta:
                with torch.no_grad(), _META, largest, warnings.catch_warnings(action="ignore"):
                    if not all(output.numel() for output in leaves(instance.model(*instance.inputs))):
                        return None
        except Exception:
            return None
        return largest.elements + sum(size.numel() for size in instance.input_shapes + instance.parameter_shapes)

    def _shape(self, values: dict[str, int]) -> Shape:
        return tuple((name, values[name]) for name, own in self.sizes.items() if values[name] != own)

    def _values(self, shape: Shape) -> dict[str, int]:
        return self.sizes | dict(shape)

    def _change(self, shape: Shape, name: str, options: Iterable[int], limit: float = math.inf) -> Shape:
        """Give `name` the first option that is accepted. Sizes that were equal may have to move together."""
        values = self._values(shape)
        twins = [other for other in values if self.sizes[other] == self.sizes[name]]
        for value in options:
            for names in ([name], twins):
                changed = self._shape(values | dict.fromkeys(names, value))
                if (elements := self.elements(changed)) is not None and elements <= limit:
                    return changed
        return shape

    def _change_all(self, shape: Shape, options: dict[str, list[int]]) -> Shape:
        at_once = self._shape({name: choices[0] for name, choices in options.items()})
        if self.elements(at_once) is not None:
            return at_once
        for name, choices in options.items():
            shape = self._change(shape, name, choices)
        return shape

    def within(self, budget: int) -> Shape:
        """Halve the largest size until the problem fits. Halving keeps the alignment that kernels rely on."""
        shape: Shape = ()
        stuck: set[str] = set()
        while (self.elements(shape) or 0) > budget:
            values = {
                name: value
                for name, value in self._values(shape).items()
                if value // 2 >= self._problem.contract.reduced.get(name, 2) and name not in stuck
            }
            if not values:
                break
            name = max(values, key=values.__getitem__)
            smaller = self._change(shape, name, [values[name] // 2], (self.elements(shape) or 0) - 1)
            if smaller == shape:
                stuck.add(name)
            shape = smaller
        return shape

    def small(self, base: Shape) -> Shape:
        """Small distinct primes, so that swapped dimensions show."""
        options = {}
        for (name, value), prime in zip(self._values(base).items(), _primes(3, 1), strict=False):
            options[name] = [prime, *(other for other in (8, 17, 24, 37, 67) if prime < other < value)]
        return self._change_all(base, options)

    def odd(self, base: Shape) -> Shape:
        """Distinct primes just below the sizes of `base`: several tiles and a tail."""
        options: dict[str, list[int]] = {}
        for name, value in self._values(base).items():
            taken = {choices[0] for choices in options.values()}
            prime = next((p for p in _primes(value - 1, -1) if p not in taken), 3)
            options[name] = [prime, value - value // 4, value + value // 2]
        return self._change_all(base, options)

    def ones(self, base: Shape) -> Shape:
        return self._change_all(base, {name: [1] for name in self.sizes})

    def longer(self, small: Shape, full: Shape, budget: int) -> tuple[Shape, ...]:
        """Each size above its value in `full`, past the next block size if cheap; then all that fit at once."""
        shapes, all_longer = [], full
        for name, value in list(self._values(full).items())[:_MAX_LONGER]:
            starts = [2 << (value - 1).bit_length()] if value <= 4096 else []
            options = [next(iter(_primes(max(start + 1, 3), 1))) for start in (*starts, value)]
            longer = self._change(small, name, [*options, 2 * value], budget)
            if self._values(longer)[name] <= value:  # It may fit with every other size at 1.
                ones = self.ones(small)
                longer = self._change(ones, name, options, budget)
                longer = small if longer == ones else longer
            shapes.append(longer)
            all_longer = self._change(all_longer, name, options[:1], budget)
        return tuple(shape for shape in dict.fromkeys([*shapes, all_longer]) if shape not in (small, full))
