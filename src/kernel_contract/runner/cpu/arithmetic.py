"""Make the interpreter's arithmetic that of a GPU: real bf16, TF32 products, and min and max that drop NaN."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock

Handle = stock.TensorHandle
_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def decode(handle: Any) -> np.ndarray:
    """The stock interpreter keeps bf16 as raw bits, and computes on those."""
    data: np.ndarray = handle.data
    if data.dtype == np.uint16 and handle.dtype.scalar == tl.bfloat16:
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data


def encode(values: np.ndarray, dtype: Any) -> Any:
    if dtype != tl.bfloat16:
        return Handle(np.asarray(values).astype(stock._get_np_dtype(dtype), copy=False), dtype)
    wide = np.asarray(values, dtype=np.float32).view(np.uint32)
    nearest_even = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
    return Handle(np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16), dtype)


def scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(encode(np.array([value]), dtype), dtype)


@_disable_current_modes()
def _from_any(handle: Any) -> np.ndarray:
    if kind := _FP8.get(handle.dtype.scalar.name):
        return torch.tensor(handle.data).view(kind).float().numpy()
    return decode(handle).astype(np.float32)


@_disable_current_modes()
def _to_fp8(values: np.ndarray, kind: torch.dtype) -> np.ndarray:
    """To the nearest, halves to even, and saturating. The stock interpreter rounds halves up, and loses their carry."""
    largest = torch.finfo(kind).max
    return torch.tensor(values).clamp(-largest, largest).to(kind).view(torch.uint8).numpy()


def _in_fp32(method: Callable[..., Any]) -> Callable[..., Any]:
    def lifted(builder: Any, *args: Any) -> Any:
        narrow = any(isinstance(arg, Handle) and decode(arg) is not arg.data for arg in args)
        if narrow:
            args = tuple(Handle(decode(arg), tl.float32) if isinstance(arg, Handle) else arg for arg in args)
        result = method(builder, *args)
        if result.data.dtype == bool:  # The stock interpreter gives a comparison the type of its operands.
            return Handle(result.data, tl.int1)
        return encode(result.data, tl.bfloat16) if narrow else result

    return lifted


def _binary(operation: Any) -> Callable[..., Any]:
    return lambda builder, left, right: builder.binary_op(left, right, operation)


def _clamp(builder: Any, value: Any, low: Any, high: Any, nan_policy: Any) -> Any:
    keep_nan = nan_policy != ir.PROPAGATE_NAN.NONE
    at_least, at_most = (np.maximum, np.minimum) if keep_nan else (np.fmax, np.fmin)
    return builder.binary_op(builder.binary_op(value, low, at_least), high, at_most)


def _fused(builder: Any, x: Any, y: Any, z: Any) -> Any:
    """The product is not rounded, unless it is of fp64 numbers."""
    return encode(decode(x).astype(np.float64) * decode(y) + decode(z), z.dtype.scalar)


def _tf32(values: np.ndarray) -> np.ndarray:
    """Tensor cores ignore the low 13 bits of an fp32 operand."""
    return np.where(np.isnan(values), values, (values.view(np.uint32) & 0xFFFFE000).view(np.float32))


def _two_tf32(values: np.ndarray) -> np.ndarray:
    """What tf32x3 keeps: the nearest TF32 number and its remainder. Below the normal range that is no more than one."""
    high = ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.isfinite(values) & np.isfinite(high), high + _tf32(values - high), values)


def install() -> None:
    builder = stock.InterpreterBuilder
    cast, narrow, dot = builder.cast_impl, builder.create_fp_to_fp, builder.create_dot

    def repaired_cast(it: Any, source: Any, target: Any) -> Any:
        if tl.bfloat16 in (source.dtype.scalar, target.scalar):
            return encode(decode(source), target.scalar)
        return cast(it, source, target)

    def repaired_narrow(it: Any, source: Any, target: Any, rounding: Any) -> Any:
        if rounding != ir.ROUNDING_MODE.RTZ and target.scalar.name in _FP8:
            return Handle(_to_fp8(_from_any(source), _FP8[target.scalar.name]), target.scalar)
        if source.dtype.scalar.name in _FP8:
            return encode(_from_any(source), target.scalar)
        if rounding == ir.ROUNDING_MODE.RTZ or source.dtype.scalar.is_fp8() or target.scalar.is_fp8():
            return narrow(it, source, target, rounding)
        return repaired_cast(it, source, target)

    def repaired_dot(it: Any, left: Any, right: Any, total: Any, precision: Any, *args: Any) -> Any:
        if left.dtype.scalar.is_fp8() or right.dtype.scalar.is_fp8():
            return dot(it, left, right, total, precision, *args)
        a, b = decode(left), decode(right)
        if left.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
            a, b = _tf32(a), _tf32(b)
        elif left.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32x3:
            a, b = _two_tf32(a), _two_tf32(b)
        kind = np.promote_types(total.data.dtype, np.float32) if total.dtype.scalar.is_floating() else total.data.dtype
        return encode(a.astype(kind) @ b.astype(kind) + decode(total), total.dtype.scalar)

    builder.create_fma = _fused
    for name in ("binary_op", "unary_op"):
        setattr(builder, name, _in_fp32(getattr(builder, name)))
    builder.cast_impl, builder.create_fp_to_fp, builder.create_dot = repaired_cast, repaired_narrow, repaired_dot
    builder.create_maxnumf, builder.create_minnumf, builder.create_clampf = _binary(np.fmax), _binary(np.fmin), _clamp
    builder.get_bf16 = lambda it, value: encode(np.array([value], np.float32), tl.bfloat16)
    # A GPU build checks neither of these, and the overflow check doubles the time.
    builder.create_assume = builder.create_assert = lambda it, *args: None
    running = stock.interpreter_builder
    running.options = dataclasses.replace(running.options, sanitize_overflow=False)
