"""Bounds checks for the interpreter, whose loads and stores go straight to this process's memory."""

from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter as stock

from kernel_contract.runner.launches import Launches

# A GPU hands out memory in 2 MiB pages: a near miss reads or corrupts a neighbour, and a far one faults.
_NEAR_BYTES = 2 << 20


class IllegalAccess(Exception):
    pass


class Bounds:
    def __init__(self, launches: Launches) -> None:
        self._launches = launches
        self._ranges: list[tuple[int, int]] | None = []

    def allow(self, tensors: list[torch.Tensor]) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors]
        self._ranges = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

    def _restrict(self, pointers: Any, mask: Any) -> Any:
        """The mask without the lanes that miss every argument, or `mask` itself if none does."""
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if self._ranges is None or not active.size:
            return mask
        low, high = int(active.min()), int(active.max())
        if any(start <= low and high < stop for start, stop in self._ranges):
            return mask
        inside, near = np.zeros(pointers.data.shape, bool), np.zeros(pointers.data.shape, bool)
        for start, stop in self._ranges:
            inside |= (pointers.data >= start) & (pointers.data < stop)
            near |= (pointers.data >= max(start - _NEAR_BYTES, 0)) & (pointers.data < stop + _NEAR_BYTES)
        if (mask.data & ~near).any():
            raise IllegalAccess("a kernel made an illegal memory access, far outside its arguments")
        if not (mask.data & ~inside).any():
            return mask
        self._launches.out_of_bounds = True
        return stock.TensorHandle(mask.data & inside, mask.dtype)

    def install(self) -> None:
        builder = stock.InterpreterBuilder
        load, store, update = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw
        to_pointer = builder.create_int_to_ptr

        def checked_load(it: Any, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
            allowed = self._restrict(pointers, mask)
            result = load(it, pointers, allowed, *args, **kwargs)
            if allowed is not mask:  # All ones: a NaN, so that using the value shows.
                result.data.view(f"i{result.data.itemsize}")[mask.data & ~allowed.data] = -1
            return result

        def checked_store(it: Any, pointers: Any, value: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
            return store(it, pointers, value, self._restrict(pointers, mask), *args, **kwargs)

        def checked_update(it: Any, operation: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
            return update(it, operation, pointers, value, self._restrict(pointers, mask), *args)

        def unchecked_pointer(it: Any, *args: Any) -> Any:
            self._ranges = None  # A table of addresses can point at any tensor.
            return to_pointer(it, *args)

        builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
        builder.create_atomic_rmw, builder.create_int_to_ptr = checked_update, unchecked_pointer
