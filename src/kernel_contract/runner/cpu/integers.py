"""Give the interpreter a GPU's integer operations. Triton 3.9 has all of these but the cast from a float."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from kernel_contract.runner.cpu.arithmetic import Handle, decode


def _wrapping(operation: np.ufunc) -> Any:
    """A mask is an integer of one bit, so the sum of two true ones is false."""
    return lambda it, left, right: it.binary_op(left, right, np.bitwise_xor if left.data.dtype == bool else operation)


def _high_half(it: Any, left: Any, right: Any) -> Any:
    """Of the product of the operands' bits, read as unsigned."""
    size = left.data.itemsize
    a, b = (x.data.view(f"u{size}").astype(np.uint64 if size < 8 else object) for x in (left, right))
    return Handle((a * b >> 8 * size).astype(f"u{size}").view(left.data.dtype), left.dtype.scalar)


def _all_ones(it: Any, dtype: Any) -> Any:
    return Handle(~np.zeros(1, stock._get_np_dtype(dtype)), dtype.scalar)


def _histogram(it: Any, values: Any, bins: int, mask: Any) -> Any:
    counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return Handle(np.bincount(values.data[counted].astype(np.int64), minlength=bins).astype(np.int32), tl.int32)


def _saturating(it: Any, source: Any, target: Any) -> Any:
    """A float out of range gives the nearest integer. One of 8 bits is cut from one of 16."""
    dtype, values = stock._get_np_dtype(target.scalar), decode(source).astype(np.float64)
    wide = np.iinfo(f"{dtype.kind}{max(dtype.itemsize, 2)}")
    result = np.clip(np.nan_to_num(values), wide.min, None).astype(wide.dtype)
    result[values >= wide.max] = wide.max
    return Handle(result.astype(dtype), target.scalar)


def install() -> None:
    builder = stock.InterpreterBuilder
    builder.create_add, builder.create_sub = _wrapping(np.add), _wrapping(np.subtract)
    builder.create_umulhi, builder.get_all_ones_value, builder.create_histogram = _high_half, _all_ones, _histogram
    builder.create_fp_to_si = builder.create_fp_to_ui = _saturating
