"""libdevice for the interpreter, computed by PyTorch in fp64."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.language.extra import libdevice as generic
from triton.language.extra.cuda import libdevice as cuda
from triton.runtime import interpreter as stock

from kernel_contract.runner.cpu.arithmetic import decode, encode

_LOOPS = tl.range, tl.static_range
_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod "
    "hypot isinf isnan lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("fast_dividef", "div_rn"), torch.div),
    **dict.fromkeys(("finitef", "isfinited"), torch.isfinite),
    **{f"fast_{name}f": getattr(torch, name) for name in ("exp", "log", "log2", "sin", "cos", "tan", "tanh", "pow")},
    "round": lambda x: torch.copysign(torch.floor(x.abs() + 0.5), x),
    "fma": lambda x, y, z: x * y + z,
    "exp10": lambda x: 10**x,
    "sqrt_rn": torch.sqrt,
    "rcp_rn": torch.reciprocal,
    "saturatef": lambda x: x.nan_to_num(0).clamp(0, 1),
    "normcdf": torch.special.ndtr,
}


def _interpreted(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        tensors = [stock.interpreter_semantic.to_tensor(arg) for arg in args]
        with _disable_current_modes():
            values = function(*(torch.from_numpy(decode(x.handle).astype(np.float64)) for x in tensors)).numpy()
        dtype = tl.int1 if values.dtype == bool else tensors[0].dtype
        blocks = any(x.type.is_block() for x in tensors)
        return tl.tensor(encode(values, dtype), tl.block_type(dtype, list(values.shape)) if blocks else dtype)

    return apply


def _missing(name: str) -> Callable[..., Any]:
    def refuse(*args: Any) -> Any:
        raise NotImplementedError(f"libdevice.{name} needs a GPU")

    return refuse


_INTERPRETED: dict[str, Callable[..., Any]] = {
    **{name: _missing(name) for name, value in vars(generic).items() if inspect.isfunction(value)},
    **{name: _interpreted(function) for name, function in _FUNCTIONS.items()},
    "float_as_int": lambda x: x.to(tl.int32, bitcast=True),
    "int_as_float": lambda x: x.to(tl.float32, bitcast=True),
}


def patch(scope: Any) -> None:
    for module in (generic, cuda):
        for name in _INTERPRETED.keys() & vars(module).keys():
            scope.set_attr(module, name, _INTERPRETED[name])


def resolve(value: Any) -> Any:
    """Serve names that a kernel's module imported directly, as in `from libdevice import tanh`."""
    if getattr(value, "__module__", None) in (generic.__name__, cuda.__name__):
        return _INTERPRETED.get(value.__name__, value)
    if any(value is loop for loop in _LOOPS) or (
        callable(value) and getattr(value, tl.core.TRITON_BUILTIN, False) is True
    ):
        return getattr(tl, value.__name__, value)
    return value
