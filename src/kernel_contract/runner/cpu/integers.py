"""Integer operations that the interpreter gets wrong before Triton 3.9."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

Handle = stock.TensorHandle


def _wrapping(operation: np.ufunc) -> Any:
    """A mask is an integer of one bit, so the sum of two true ones is false."""
    return lambda it, left, right: it.binary_op(left, right, np.bitwise_xor if left.data.dtype == bool else operation)


def _high_half(it: Any, left: Any, right: Any) -> Any:
    """Of the product of the operands' bits, read as unsigned."""
    size = left.data.itemsize
    a, b = (x.data.view(f"u{size}").astype(object) for x in (left, right))
    return Handle((a * b >> 8 * size).astype(f"u{size}").view(left.data.dtype), left.dtype.scalar)


def _all_ones(it: Any, dtype: Any) -> Any:
    return Handle(~np.zeros(1, stock._get_np_dtype(dtype)), dtype.scalar)


def _histogram(it: Any, values: Any, bins: int, mask: Any) -> Any:
    counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return Handle(np.bincount(values.data[counted].astype(np.int64), minlength=bins).astype(np.int32), tl.int32)


def install() -> None:
    builder = stock.InterpreterBuilder
    builder.create_add, builder.create_sub = _wrapping(np.add), _wrapping(np.subtract)
    builder.create_umulhi, builder.get_all_ones_value, builder.create_histogram = _high_half, _all_ones, _histogram
