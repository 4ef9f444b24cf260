"""Count, measure and disable launches at the CUDA driver, from NVRTC, CuPy, Numba or any language that asks it.

A kernel is the candidate's own if it is named after one that the candidate wrote, and no library launches it.
"""

import ctypes
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import partial
from typing import Any

from kernel_contract.core.verdict import KernelUsage
from kernel_contract.runner import symbols
from kernel_contract.runner.launches import Launches

_NEEDS_NO_HOOK = {"torch", "triton", "numpy", *sys.stdlib_module_names} - {"ctypes"}
_IMPORTS = re.compile(r"^[ \t]*(?:import (\w+)(?=[.,;\r\n]| as | *#|$)|from (\w+)[\w.]* import )", re.MULTILINE)
_WRITTEN = re.compile(r"(?:__global__[^;{]*?|\.entry\s+|@[^@]*?\bdef\s+)\b(?!__)(\w+)\s*\(")
# Triton's launches and an extension's, through the runtime, are counted where they start.
_NOT_OWN = re.compile(r"libcu(blas|dnn|fft|rand|solver|sparse|tensor|dart)|libnccl|libtorch_cuda|xla|triton|cuda_utils")
_SHARED_BYTES, _LOCAL_BYTES, _REGISTERS = 1, 3, 4


class _Config(ctypes.Structure):
    _fields_ = (("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint), ("stream", c_void_p))


_LAUNCHERS = {
    "cuLaunchKernel": CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuLaunchCooperativeKernel": CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, c_void_p),
    "cuLaunchKernelEx": CFUNCTYPE(c_int, POINTER(_Config), c_void_p, c_void_p, c_void_p),
}
_LOOKUP = (c_char_p, POINTER(c_void_p), c_int, c_uint64)


def is_needed(text: str) -> bool:
    """Code that uses only PyTorch and Triton is spared it."""
    imported = {"".join(found) for found in _IMPORTS.findall(text)}
    return bool(imported - _NEEDS_NO_HOOK or re.search("cuLaunch|_compile_kernel", text))


class DriverHook:
    def __init__(self, driver: ctypes.CDLL, launches: Launches, text: str, shared_limit: int) -> None:
        """Before the candidate is imported: whoever has the driver's addresses already goes past it."""
        self._driver, self._launches, self._shared_limit = driver, launches, shared_limit
        self._names = set(_WRITTEN.findall(text))
        self._named_in_strings = tuple(re.findall(r"""["'](\w{3,})["']""", text)) * ("Kernel(" in text)  # As in CuPy.
        self._own: dict[str, bool] = {}
        self._stand_ins: dict[int, Any] = {}  # By the address of the real function.
        exported = [name + suffix for name in _LAUNCHERS for suffix in ("", "_ptsz")]
        for name in (*exported, "cuGetProcAddress", "cuGetProcAddress_v2"):
            if hasattr(driver, name):
                real = symbols.address_of(driver[name])
                symbols.redirect(driver, name, self._stand_in(name.removesuffix("_ptsz"), real))

    def _stand_in(self, name: str, address: int) -> int:
        if address not in self._stand_ins:
            kind = _LAUNCHERS.get(name) or CFUNCTYPE(c_int, *_LOOKUP, *[c_void_p] * name.endswith("_v2"))
            self._stand_ins[address] = kind(
                partial(self._launch if name in _LAUNCHERS else self._look_up, kind(address))
            )
        return symbols.address_of(self._stand_ins[address])

    def _look_up(self, real: Callable[..., int], symbol: bytes, found: Any, version: int, *rest: Any) -> int:
        status, name = real(symbol, found, version, *rest), (symbol or b"").decode(errors="replace")
        wanted = not status and found[0] and name in (*_LAUNCHERS, "cuGetProcAddress")
        if wanted and found[0] not in map(symbols.address_of, self._stand_ins.values()):
            found[0] = self._stand_in(name + "_v2" * (name not in _LAUNCHERS and version >= 12_000), found[0])
        return status

    def _launch(self, real: Callable[..., int], *arguments: Any) -> int:
        if isinstance(arguments[0], int | None):
            handle, config = arguments[0], _Config(arguments[1:4], arguments[4:7], *arguments[7:9])
        else:
            handle, config = arguments[1], arguments[0].contents
        name, function = self._named(handle)
        if name not in self._own:
            self._own[name] = self._is_written(name) and not any(map(_NOT_OWN.search, symbols.callers()))
        if not self._own[name]:
            return real(*arguments)
        launches = self._launches
        launches.count += 1
        if launches.watched:
            launches.grid_height = max(launches.grid_height, *config.grid[1:])
            launches.side_stream |= bool(config.stream)
            launches.kernels[self._usage(name, function, config)] = None
        if launches.disabled:
            return 0
        status = 0
        # No exception can cross the driver. If the kernel has faulted, the next call sees that too.
        with suppress(RuntimeError), launches.witnessed(name):
            status = real(*arguments)
        return status

    def _named(self, handle: int | None) -> tuple[str, c_void_p]:
        """A launch takes a function, or a kernel that has one in each context."""
        name, function = c_char_p(), c_void_p(handle)
        is_kernel = self._driver.cuFuncGetName(byref(name), function)
        if is_kernel and not self._driver.cuKernelGetFunction(byref(function), c_void_p(handle)):
            self._driver.cuFuncGetName(byref(name), function)
        return (name.value or b"").decode(errors="replace"), function

    def _is_written(self, name: str) -> bool:
        """Languages mangle a name, or add to it."""
        if re.match(r"(_ZN?\d+)?(cupy|cub\d|thrust)", name):
            return False
        parts = (rf"(?:^|_|{len(each)}){each}(?![a-z])|{len(each)}{each}" for each in self._names)
        return name.startswith(self._named_in_strings) or any(re.search(part, name) for part in parts)

    def _usage(self, name: str, function: c_void_p, config: _Config) -> KernelUsage:
        def attribute(number: int) -> int:
            self._driver.cuFuncGetAttribute(byref(value := c_int()), number, function)
            return value.value

        return KernelUsage(
            name=name[:200],
            registers=attribute(_REGISTERS),
            threads=config.block[0] * config.block[1] * config.block[2],
            spill_bytes=attribute(_LOCAL_BYTES),
            shared_bytes=attribute(_SHARED_BYTES) + config.shared,
            shared_limit=self._shared_limit,
        )
