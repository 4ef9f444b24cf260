"""Atomic operations that the interpreter lacks: adding bf16, exchanging floats, and adding through a descriptor."""

from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock

from kernel_contract.runner.cpu.arithmetic import Handle


def _add_in_turns(it: Any, pointers: Any, values: Any, mask: Any) -> Any:
    """Lanes that share an address take turns, and each sum is rounded. Gives the values that they found."""
    waiting, found = np.broadcast_to(mask.data, pointers.data.shape).astype(bool), np.zeros_like(values.data)
    while (lanes := np.flatnonzero(waiting)).size:
        turn = np.zeros_like(waiting)
        turn.flat[lanes[np.unique(pointers.data.flat[lanes], return_index=True)[1]]] = True
        old = stock._interpreter.load(pointers.data, turn, found, found.dtype)
        total = it.create_fadd(Handle(old, values.dtype), values)
        stock._interpreter.store(pointers.data, total.data, turn)
        waiting, found = waiting & ~turn, old
    return Handle(found, values.dtype.scalar)


def _reduce_through(it: Any, kind: Any, descriptor: Any, values: Any, offsets: Any) -> None:
    if kind != ir.DESCRIPTOR_REDUCE_KIND.ADD:
        raise NotImplementedError("of a descriptor's atomic operations, all but atomic_add need a GPU")
    pointers, mask = descriptor.materialize_pointers(offsets)
    add = ir.ATOMIC_OP.FADD if values.dtype.scalar.is_floating() else ir.ATOMIC_OP.ADD
    it.create_atomic_rmw(add, pointers, values, Handle(np.asarray(mask.data), tl.int1), ir.MEM_SEMANTIC.RELAXED, None)


def install() -> None:
    builder = stock.InterpreterBuilder
    update = builder.create_atomic_rmw

    def repaired(it: Any, operation: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
        dtype = values.dtype.scalar
        if operation == ir.ATOMIC_OP.FADD and dtype == tl.bfloat16:
            return _add_in_turns(it, pointers, values, mask)
        if operation == ir.ATOMIC_OP.XCHG and dtype in (tl.float32, tl.float64):
            bits = Handle(values.data.view(f"i{values.data.itemsize}"), dtype)
            return Handle(update(it, operation, pointers, bits, mask, *order).data.view(values.data.dtype), dtype)
        return update(it, operation, pointers, values, mask, *order)

    builder.create_atomic_rmw, builder.create_descriptor_reduce = repaired, _reduce_through
