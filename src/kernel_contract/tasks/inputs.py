"""Make a probe's inputs on the device.

Values are changed where `get_inputs` draws its random numbers, not afterwards, so what it builds from them stays in
the task's domain: a triangular matrix stays triangular, and probabilities still sum to 1.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from kernel_contract.core.probe import Layout, Probe, Shape
from kernel_contract.core.tensors import seed_everything
from kernel_contract.tasks import distributions
from kernel_contract.tasks.problem import Problem

_RANDOM = {"rand", "randn", "rand_like", "randn_like", "normal", "uniform_", "normal_"}
_NARROW = (torch.float16, torch.bfloat16)
Refill = Callable[[torch.Tensor], object]


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _NARROW else dtype


class _Sources(TorchFunctionMode):
    def __init__(self, device: torch.device, refill: Refill, widen: bool) -> None:
        super().__init__()
        self._device, self._refill, self._widen = device, refill, widen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "cuda":
            return args[0].to(self._device)
        if self._widen:
            if name in ("half", "bfloat16"):
                return args[0].float()
            args, kwargs = tree_map_only(torch.dtype, _widened, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = self._device
        if "generator" in kwargs:  # A generator with a fixed seed would make the inputs known in advance.
            kwargs["generator"] = None
        result = func(*args, **kwargs)
        if name in _RANDOM and result.is_floating_point() and result.dim():
            self._refill(result.detach())
        return result


def call_get_inputs(
    problem: Problem, shape: Shape, device: torch.device, refill: Refill = lambda x: None, *, widen: bool = False
) -> tuple[list[Any], Any]:
    """The flattened inputs, and their structure. `widen` makes 16-bit ones in fp32, to be rounded to another dtype."""
    with device, _Sources(device, refill, widen):
        made = problem.module(shape).get_inputs()
    if not isinstance(made, list | tuple):
        raise TypeError(f"get_inputs must return a list, not {type(made).__name__}")
    flat, structure = tree_flatten(list(made))
    return [x.detach().to(device) if isinstance(x, torch.Tensor) else x for x in flat], structure


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class Inputs:
    def __init__(self, problem: Problem, device: torch.device, shape: Shape) -> None:
        """Learn, at a modest `shape`, which inputs may take other values."""
        self._problem, self._device = problem, device
        sources: list[torch.Tensor] = []
        own, structure = self._call(shape, 0, sources.append)
        redrawn, _ = self._call(shape, 0, lambda x: x.mul_(-0.75))
        # Labels, indices and masks keep their own values, whatever their dtype.
        self._free = [i for i, x in enumerate(own) if _is_float(x) and x.dim() and not torch.equal(x, x.round())]
        # These come from numpy, say, so there is no draw to change, and they are overwritten instead.
        self._direct = [i for i in self._free if torch.equal(own[i], redrawn[i])]
        self._kept = [
            i
            for i, x in enumerate(own)
            if isinstance(x, torch.Tensor) and i not in self._free and not torch.equal(x, redrawn[i])
        ]
        self.sources = len(sources) + len(self._direct)
        self.dtype = next((x.dtype for x in own if _is_float(x)), torch.float32)
        # An fp32 input of a 16-bit task, such as a scale, is fp32 in every dtype.
        self._retyped = [
            i for i, x in enumerate(own) if _is_float(x) and not (self.dtype in _NARROW and x.dtype == torch.float32)
        ]
        places = tree_unflatten(list(range(len(own))), structure)
        self._bounds = {
            index: bounds
            for position, bounds in problem.bounds.items()
            for index in tree_flatten(places[position : position + 1])[0]
            if _is_float(own[index])
        }

    def _call(self, shape: Shape, seed: int, refill: Refill, *, widen: bool = False) -> tuple[list[Any], Any]:
        seed_everything(seed)
        return call_get_inputs(self._problem, shape, self._device, refill, widen=widen)

    def draw(self, probe: Probe, seed: int, instead_of_poison: float | None = None) -> list[Any]:
        dtype = getattr(torch, probe.dtype) if probe.dtype else self.dtype
        fill = distributions.FILLS.get(probe.values, distributions.FILLS["signed"])
        place = 0

        def refill(x: torch.Tensor) -> None:
            nonlocal place
            fill(x, dtype, place)
            if probe.poison and probe.poison.source in (None, place):
                value = float(probe.poison.value) if instead_of_poison is None else instead_of_poison
                distributions.poison(x, probe.poison, value)
            place += 1

        flat, structure = self._call(probe.shape, seed, refill, widen=bool(probe.dtype))
        for index in self._direct:
            flat[index] = flat[index].clone()
            refill(flat[index])
        for rank, index in enumerate(self._free):
            if (factor := distributions.scale(probe.values, dtype, rank)) != 1:
                flat[index] = flat[index] * factor
        if self._kept:
            own, _ = self._call(probe.shape, seed, lambda x: None)
            flat = [own[index] if index in self._kept else x for index, x in enumerate(flat)]
        if probe.values == "negative":  # Python floats are inputs too. A smaller one stays in its domain.
            flat = [0.75 * x if type(x) is float else x for x in flat]
        for index, (low, high) in self._bounds.items():
            flat[index] = flat[index].clamp(low, high)
        if probe.dtype:
            flat = [x.to(dtype) if index in self._retyped else x for index, x in enumerate(flat)]
        return list(tree_unflatten([lay_out(x, probe.layout) for x in flat], structure))

    def rounded(self, inputs: list[Any]) -> list[torch.Tensor]:
        """The inputs that stand for real numbers, and so are known only to one rounding."""
        flat, _ = tree_flatten(inputs)
        return [flat[index] for index in self._free]


def lay_out(x: Any, layout: Layout) -> Any:
    if layout == "contiguous" or not isinstance(x, torch.Tensor) or not x.dim():
        return x
    if layout == "transposed":
        return x.mT.contiguous().mT if x.dim() > 1 else x
    gap = torch.nan if x.is_floating_point() else 0
    if layout == "sliced":
        return x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 1), gap)[..., : 2 * x.shape[-1] : 2].copy_(x)
    return x.new_full((x.numel() + 1,), gap)[1:].view(x.shape).copy_(x)
