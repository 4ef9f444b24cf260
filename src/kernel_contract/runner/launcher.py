"""One launcher for nearly all kernels. Triton 3.6 builds one in C for each signature, as slowly as a small kernel.

The driver takes each parameter's size from the kernel. So Triton's own launcher for many 64-bit words serves any
kernel whose arguments fit in them.
"""

import struct
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from triton.backends.nvidia import driver
from triton.runtime import build

_WORDS = 64
_SCRATCH_POINTERS = 2  # They follow a kernel's own arguments, and are null.
_FORMATS = {"*": "Q", "i32": "i4x", "u32": "I4x", "i64": "q", "u64": "Q", "u1": "B7x", "fp32": "f4x", "fp64": "d"}
_PLAIN = {
    "num_ctas": 1,
    "global_scratch_size": 0,
    "profile_scratch_size": 0,
    "launch_cooperative_grid": False,
    "launch_pdl": False,
}
_LEADING = 9  # Arguments before the kernel's: the grid, the stream, the function, its metadata and the hooks.
_of_words: Any = None


def install(active: Any) -> None:
    """Later releases of Triton have one launcher by themselves."""
    global _of_words
    if hasattr(driver, "make_launcher"):
        words = SimpleNamespace(signature=dict.fromkeys(range(_WORDS), "u64"))
        _of_words = driver.CudaLauncher(
            words, SimpleNamespace(**_PLAIN, global_scratch_align=1, profile_scratch_align=1)
        )
        active.launcher_cls = launcher_for
        _build_others_quickly()


def _build_others_quickly() -> None:
    """They only pass arguments on, and -O3 triples the wait."""
    real: Any = build._build

    def quick(name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "__triton_launcher":
            args = (*args[:-1], [*args[-1], "-O0"])
        return real(name, *args, **kwargs)

    build._build = quick


def launcher_for(source: Any, metadata: Any) -> Any:
    every = enumerate(map(str, source.signature.values()))
    kinds = {place: "*" if kind.startswith("*") else kind for place, kind in every if kind != "constexpr"}
    fits = len(kinds) + _SCRATCH_POINTERS <= _WORDS and all(kind in _FORMATS for kind in kinds.values())
    if _of_words and fits and all(getattr(metadata, name) == plain for name, plain in _PLAIN.items()):
        return _InWords(source, metadata, kinds)
    return driver.CudaLauncher(source, metadata)


def _address(tensor: Any) -> int:
    if not tensor.is_cuda:
        raise TypeError
    address: int = tensor.data_ptr()
    return address


class _InWords:
    def __init__(self, source: Any, metadata: Any, kinds: dict[int, str]) -> None:
        self._source, self._metadata = source, metadata
        self._places = [(_LEADING + place, kind == "*") for place, kind in kinds.items()]
        formats = "".join(_FORMATS[kind] for kind in kinds.values())
        self._pack = struct.Struct(f"<{formats}{8 * (_WORDS - len(kinds))}x").pack
        self._unpack = struct.Struct(f"<{_WORDS}Q").unpack

    @cached_property
    def _own(self) -> Any:
        return driver.CudaLauncher(self._source, self._metadata)

    def __call__(self, *given: Any) -> None:
        """An unusual argument, such as pinned memory, is for Triton's own launcher to take or to refuse."""
        try:
            packed = self._pack(*[_address(given[at]) if pointer else given[at] for at, pointer in self._places])
        except (AttributeError, IndexError, TypeError, OverflowError, struct.error):
            packed = b""
        if packed:
            _of_words(*given[:_LEADING], *self._unpack(packed))
        else:
            self._own(*given)
