"""A candidate's `custom_op` or `triton_op` is its own code, so a watcher must see through it as through a function."""

from contextlib import nullcontext
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from kernel_contract.core.tensors import leaves

_PYTORCH = ("aten", "prim", "prims", "profiler")


class SeesInside(TorchDispatchMode):
    supports_higher_order_operators = True
    function_mode: TorchFunctionMode | None = None  # PyTorch leaves it too, on the way into an operator.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would do nothing while it is watched."""
        return True

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one of PyTorch's own."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):  # Such as flex_attention. What it writes is a library's hidden work.
            return func(*args, **kwargs)
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # A compiler is tracing, as Helion's does, and nothing runs.
        if func.namespace in _PYTORCH:
            return self.operator(func, args, kwargs)
        on_gpu = any(tensor.is_cuda for tensor in leaves((args, kwargs)))
        backend = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA if on_gpu else torch._C.DispatchKey.CPU)
        _push_mode(self)
        try:
            with self.function_mode or nullcontext():
                return func.redispatch(backend, *args, **kwargs)
        finally:
            _pop_mode()
