"""A space of arbitrary text that survives Gymnasium's vector environments.

Gymnasium's own Text space has a fixed alphabet, and through shared memory it reads back as zeros.
"""

import ctypes
import multiprocessing
import string
from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory

MAX_SHARED_BYTES = 4 << 20


class AnyText(Space[str]):
    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return "".join(self.np_random.choice(list(string.ascii_letters + " \n"), size=32))

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyText)

    def __repr__(self) -> str:
        return "AnyText()"


class _SharedTexts(Sequence[str]):
    """AsyncVectorEnv reads shared memory once and copies the result at each step, so this view must stay live."""

    def __init__(self, memory: Any) -> None:
        self._lengths, self._buffers = memory

    def __len__(self) -> int:
        return len(self._buffers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]
        return ctypes.string_at(self._buffers[index], self._lengths[index]).decode(errors="surrogatepass")

    def __deepcopy__(self, memo: Any) -> tuple[str, ...]:
        return tuple(self)


@create_shared_memory.register(AnyText)
def _create(space: AnyText, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return ctx.RawArray(ctypes.c_long, n), [ctx.RawArray(ctypes.c_char, MAX_SHARED_BYTES) for _ in range(n)]


@read_from_shared_memory.register(AnyText)
def _read(space: AnyText, shared_memory: Any, n: int = 1) -> Any:
    return _SharedTexts(shared_memory)


@write_to_shared_memory.register(AnyText)
def _write(space: AnyText, index: int, value: Any, shared_memory: Any) -> None:
    data = value.encode(errors="surrogatepass")
    if len(data) > MAX_SHARED_BYTES:
        raise ValueError(f"an observation of {len(data):,} bytes does not fit shared memory; pass shared_memory=False")
    lengths, buffers = shared_memory
    ctypes.memmove(buffers[index], data, len(data))
    lengths[index] = len(data)
