"""Call a problem's `get_inputs` on a device, and change its random tensors as they are drawn."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only

from kernel_contract.core.probe import Shape
from kernel_contract.tasks.problem import Problem

_RANDOM = {"rand", "rand_like", "randn", "randn_like", "normal", "uniform_", "normal_"}
NARROW = (torch.float16, torch.bfloat16)
Refill = Callable[[torch.Tensor], object]
End = Literal["lowest", "highest", "varied"]


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW else dtype


def _integer_range(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[int, int] | None:
    if name in ("bernoulli", "bernoulli_"):
        return 0, 1
    if name not in ("randint", "randint_like", "random_"):
        return None
    bounds = [bound for bound in (*args, kwargs.get("low"), kwargs.get("high")) if type(bound) is int]
    return (bounds[0] if len(bounds) > 1 else 0, bounds[-1] - 1) if bounds else None


class _Sources(TorchFunctionMode):
    def __init__(
        self, device: torch.device, refill: Refill | None, widen: bool, end: End | None, points: tuple[float, ...]
    ) -> None:
        super().__init__()
        self._points = [int(point) for point in points if point % 1 == 0]
        self._device, self._refill, self._widen, self._end = device, refill, widen, end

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
            if self._refill:
                self._refill(result.detach())
            elif self._end in ("lowest", "highest") and result.numel():
                result.detach().fill_(result.max() if self._end == "highest" else result.min())
        elif self._end and (ends := _integer_range(name, args, kwargs)):
            if self._end == "varied":  # Then a padding index occurs, beside others.
                result.detach().masked_fill_(torch.rand(result.shape, device=result.device) < 0.25, ends[0])
            else:
                result.detach().fill_(ends[self._end == "highest"])
        elif self._points and (ends := _integer_range(name, args, kwargs)):
            inside = [point for point in self._points if ends[0] < point < ends[1]]
            if inside and result.is_contiguous():
                places = result.detach().view(-1)[::2]
                places.copy_(result.new_tensor(inside)[torch.arange(len(places), device=result.device) % len(inside)])
        return result


def call_get_inputs(
    problem: Problem,
    shape: Shape,
    device: torch.device,
    refill: Refill | None = None,
    *,
    widen: bool = False,
    end: End | None = None,
    points: tuple[float, ...] = (),
) -> tuple[list[Any], Any]:
    """The flattened inputs, and their structure.

    `widen` makes 16-bit ones in fp32, to be rounded to another dtype. With `end`, every draw that `refill` does not
    see gives that end of its range. With "varied", a quarter of each integer draw is at its lowest.
    Half of each integer draw is put at those `points` that lie within its range.
    """
    with device, _Sources(device, refill, widen, end, points):
        made = problem.module(shape).get_inputs()
    if not isinstance(made, list | tuple):
        raise TypeError(f"get_inputs must return a list, not {type(made).__name__}")
    flat, structure = tree_flatten(list(made))
    return [x.detach().to(device) if isinstance(x, torch.Tensor) else x for x in flat], structure
