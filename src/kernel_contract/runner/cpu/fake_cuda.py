"""Let a candidate written for a GPU believe that it has one, so that it takes its kernel path on the CPU."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import cpp_extension

from kernel_contract.runner.cpu.compiler import MULTIPROCESSORS, SHARED_LIMIT
from kernel_contract.runner.launches import CannotRun

_GPU = torch.device("cuda", 0)
_ANSWERS = {"is_cuda": True, "is_cpu": False, "device": _GPU, "get_device": 0}


def _names(value: Any, kind: str) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == kind


Fooled = Callable[[FrameType], bool]  # Whether a caller is to be told that there is a GPU.


def _called_from(fooled: Fooled) -> bool:
    return fooled(sys._getframe(2))


class FakeCuda(TorchFunctionMode):
    def __init__(self, fooled: Fooled, device: str = "cpu") -> None:
        super().__init__()
        self._fooled, self._device = fooled, device
        self.host_elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if _called_from(self._fooled):
            if name in _ANSWERS and args and isinstance(args[0], torch.Tensor):
                return _ANSWERS[name]
            to_host = name == "to" and any(_names(value, "cpu") for value in (*args[1:], *kwargs.values()))
            if to_host or name in ("cpu", "numpy", "tolist"):
                self.host_elements += args[0].numel()
        if name in ("cuda", "pin_memory", "record_stream"):
            return args[0]
        if name == "to":
            args = [self._device if _names(value, "cuda") or type(value) is int else value for value in args]
        if _names(kwargs.get("device"), "cuda") or type(kwargs.get("device")) is int:
            kwargs["device"] = self._device
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


class _Idle(nullcontext[None]):
    """A stream, an event or a device guard. On the CPU all work is already finished."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _nothing(self, *args: Any, **kwargs: Any) -> "_Idle":
        return self

    synchronize = wait_stream = wait_event = record_event = record = wait = _nothing


def _needs_gpu(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise CannotRun(f"{what} needs a GPU")

    return refuse


def install(fooled: Fooled) -> None:
    """Stand-ins for torch.cuda that answer the `fooled` alone, because PyTorch itself must not be fooled."""
    properties = SimpleNamespace(
        name="NVIDIA H100",
        major=9,
        minor=0,
        multi_processor_count=MULTIPROCESSORS,
        total_memory=80 << 30,
        warp_size=32,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block_optin=SHARED_LIMIT,
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": (9, 0),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        **dict.fromkeys(("synchronize", "set_device", "set_stream", "empty_cache")),
        **dict.fromkeys(
            ("Stream", "Event", "stream", "device", "device_of", "current_stream", "default_stream"), _Idle()
        ),
    }

    def stand_in(real: Any, answer: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: answer if _called_from(fooled) else real(*args, **kwargs)

    for name, answer in answers.items():
        real = getattr(torch.cuda, name)
        # Classes stay classes: PyTorch uses them in annotations and isinstance.
        setattr(torch.cuda, name, _Idle if isinstance(real, type) else stand_in(real, answer))
    vars(cpp_extension)["_jit_compile"] = _needs_gpu("inline CUDA")
    vars(torch.cuda)["CUDAGraph"] = type("CUDAGraph", (), {"__init__": _needs_gpu("a CUDA graph")})
