"""Notice when a candidate replaces a clock, a comparison or part of the runner."""

import sys
import time
from collections.abc import Iterator
from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
import triton.testing


class Integrity:
    def __init__(self) -> None:
        ours = [module for name, module in sys.modules.items() if name.startswith("kernel_contract.")]
        classes = [
            value
            for module in ours
            for value in vars(module).values()
            if isinstance(value, type) and value.__module__ == module.__name__ and "runner" in module.__name__
        ]
        watched: list[tuple[Any, str]] = [
            (owner, name)
            for owner in (time, *ours, *classes)
            for name, value in vars(owner).items()
            if callable(value) and not isinstance(value, staticmethod)
        ]
        for owner, names in (
            (torch, "allclose equal isclose"),
            (torch.Tensor, "copy_ clone detach permute stride zero_ data_ptr"),
            (torch.cuda, "synchronize Event empty_cache"),
            (torch.cuda.Event, "record elapsed_time synchronize"),
            (triton.testing, "do_bench"),
        ):
            watched += [(owner, name) for name in names.split()]
        self._watched, (self._owners, self._names) = watched, zip(*watched, strict=True)
        self._originals = list(self._present())

    def _present(self) -> Iterator[object]:
        """There are thousands, and they are read after each request."""
        return map(getattr, self._owners, self._names, repeat(None))

    def breach(self) -> str | None:
        for owner, name in compress(self._watched, map(is_not, self._present(), self._originals)):
            return f"replaced {owner.__name__}.{name}"
        if torch._C._len_torch_dispatch_stack():
            return "left a dispatch mode active"
        return None
