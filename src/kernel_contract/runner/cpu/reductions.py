"""Reductions and scans that apply the kernel's own combine function to whole blocks, in log n steps.

The stock interpreter calls it once per element, or swaps in a numpy function with other rules for NaN and bf16.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from kernel_contract.runner.cpu.syntax import BranchOnBlock

_SHORTCUTS = {"_sum_combine": np.add, "_elementwise_max": np.fmax, "_elementwise_min": np.fmin}


def _tensor(data: np.ndarray, dtype: Any) -> Any:
    if not data.ndim:
        return tl.tensor(stock.TensorHandle(data.reshape(1), dtype), dtype)
    return tl.tensor(stock.TensorHandle(np.ascontiguousarray(data), dtype), tl.block_type(dtype, list(data.shape)))


def _combine(function: Any, left: list[np.ndarray], right: list[np.ndarray], dtypes: list[Any]) -> list[np.ndarray]:
    """A combine function is written for scalars. One that branches on them is called element by element."""
    try:
        result = function(*map(_tensor, left, dtypes), *map(_tensor, right, dtypes))
    except BranchOnBlock:
        pairs = [
            _combine(function, [x[at].reshape(1) for x in left], [x[at].reshape(1) for x in right], dtypes)
            for at in np.ndindex(left[0].shape)
        ]
        return [np.concatenate(column).reshape(left[0].shape) for column in zip(*pairs, strict=True)]
    parts = result if isinstance(result, tuple | tl.tuple) else (result,)
    return [np.broadcast_to(part.handle.data, left[0].shape) for part in parts]


def _reduce(operation: Any, inputs: Any) -> list[Any]:
    dtypes = [tensor.dtype.scalar for tensor in inputs]
    axis, shape = operation.axis, inputs[0].handle.data.shape
    blocks = [np.moveaxis(x.handle.data, axis, 0) if axis is not None else x.handle.data.ravel() for x in inputs]
    function = operation.combine_fn
    shortcut = _SHORTCUTS.get(function.__name__) if function.module == tl.standard.__name__ else None
    while len(blocks[0]) > 1:
        left, right = [block[0::2] for block in blocks], [block[1::2] for block in blocks]
        if shortcut and dtypes[0] != tl.bfloat16:
            blocks = [shortcut(left[0], right[0])]
        else:
            blocks = _combine(operation.combine_fn, left, right, dtypes)
    results = [np.asarray(block[0]) for block in blocks]
    if operation.keep_dims:
        results = [x.reshape([1] * len(shape)) if axis is None else np.expand_dims(x, axis) for x in results]
    return list(map(_tensor, results, dtypes))


def _scan(operation: Any, inputs: Any) -> list[Any]:
    dtypes = [tensor.dtype.scalar for tensor in inputs]
    direction = -1 if operation.reverse else 1
    blocks = [np.moveaxis(x.handle.data, operation.axis, 0)[::direction] for x in inputs]
    distance = 1
    while distance < len(blocks[0]):
        merged = _combine(operation.combine_fn, [np.roll(block, distance, 0) for block in blocks], blocks, dtypes)
        blocks = [np.concatenate([old[:distance], new[distance:]]) for old, new in zip(blocks, merged, strict=True)]
        distance *= 2
    return [
        _tensor(np.moveaxis(x[::direction], 0, operation.axis), kind) for x, kind in zip(blocks, dtypes, strict=True)
    ]


def install() -> None:
    stock.ReduceOps.apply_impl, stock.ScanOps.apply_impl = _reduce, _scan
