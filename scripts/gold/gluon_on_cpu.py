"""Give gdn_ref's Gluon kernels a meaning in Triton's interpreter, which has none for shared memory or tensor cores.

Layouts are ignored, and a program is one thread, so a missing barrier does not show. A copy lands only once it is
awaited, and until then its tile holds NaN. So a wrong count in a wait does show.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from kernel_contract.gdn_ref import hopper


def _plain(value: Any) -> Any:
    return value.handle.data.item() if isinstance(value, tl.tensor) else getattr(value, "value", value)


@dataclass
class Shared:
    values: np.ndarray  # In fp32, whatever the dtype.
    dtype: tl.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def index(self, place: Any) -> "Shared":
        return Shared(self.values[int(_plain(place))], self.dtype)

    def permute(self, order: tuple[int, ...]) -> "Shared":
        return Shared(self.values.transpose(order), self.dtype)

    def load(self, layout: object = None) -> Any:
        kind = tl.block_type(tl.float32, list(self.shape))
        return tl.tensor(TensorHandle(self.values.copy(), tl.float32), kind).to(self.dtype)

    def store(self, x: Any) -> None:
        assert x.dtype == self.dtype
        self.values[...] = x.to(tl.float32).handle.data


class Copies:
    def __init__(self) -> None:
        self._open: list[tuple[Shared, Any]] = []
        self._committed: deque[list[tuple[Shared, Any]]] = deque()

    def start_copy(self, tile: Shared, at: Any, inside: Any = None) -> None:
        self._open.append((tile, tl.load(at, inside, None if inside is None else 0.0)))
        tile.values[...] = np.nan

    def commit_group(self) -> None:
        self._committed.append(self._open)
        self._open = []

    def wait_group(self, later: Any) -> None:
        while len(self._committed) > _plain(later):
            for tile, x in self._committed.popleft():
                tile.store(x)

    def mbarrier_arrive(self, signal: Shared, increment_count: bool) -> None:
        self.commit_group()
        self.wait_group(0)
        PARTITIONS.arrive(signal)


class Partitions:
    """Of a warp-specialised program. Each runs until it must wait, and so gets as far ahead as it may."""

    def __init__(self) -> None:
        self._baton = threading.Condition()

    def MBarrierLayout(self) -> None:
        pass

    def init(self, signal: Shared, arrivals: int) -> None:
        signal.values[...] = 0  # Its completed phases.

    def arrive(self, signal: Shared) -> None:
        signal.values += 1
        self._baton.notify_all()

    def wait(self, signal: Shared, phase: Any) -> None:
        if not self._baton.wait_for(lambda: signal.values[0] % 2 != _plain(phase), timeout=60):
            raise TimeoutError("the partitions wait for each other")

    def run(self, partitions: list[tuple[Callable[..., Any], tuple[Any, ...]]], *resources: object) -> Any:
        def with_baton(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
            with self._baton:
                return function(*arguments)

        with ThreadPoolExecutor(len(partitions)) as threads:
            first, *_ = threads.map(with_baton, *zip(*partitions, strict=True))
        return first


PARTITIONS = Partitions()


def _product(a: Any, b: Shared, total: Any, **_: object) -> Any:
    return tl.dot(a.load() if isinstance(a, Shared) else a, b.load(), total, input_precision="tf32")


class Language:
    """Gluon's, where it is not Triton's."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)

    num_warps = staticmethod(lambda: 4)
    to_tensor = staticmethod(lambda x: tl.full((), _plain(x), tl.int32))
    arange = staticmethod(lambda start, end, layout: tl.arange(start, end))
    zeros = staticmethod(lambda shape, dtype, layout: tl.zeros(shape, dtype))
    full = staticmethod(lambda shape, value, dtype, layout: tl.full(shape, value, dtype))
    warp_specialize = PARTITIONS.run
    convert_layout = staticmethod(lambda x, layout: x)

    @staticmethod
    def allocate_shared_memory(dtype: Any, shape: list[Any], layout: object) -> Shared:
        return Shared(np.full([*map(_plain, shape)], np.nan, np.float32), _plain(dtype))


def install() -> None:
    copies = Copies()
    tl.block_type.layout = None
    stand_ins = SimpleNamespace(
        gl=Language(),
        async_copy=copies,
        start_copy=copies.start_copy,
        commit_group=copies.commit_group,
        afresh=lambda number: number,
        barrier=lambda: None,
        fence_async_shared=lambda: None,
        product_layout=lambda *_: None,
        line_layout=lambda *_: None,
        mbarrier=PARTITIONS,
        memory_layout=lambda *_: None,
        warpgroup_mma=_product,
        warpgroup_mma_wait=lambda later, products: products if len(products) > 1 else products[0],
    )
    for name, module in sys.modules.items():
        if name.startswith(f"{hopper.__name__}."):
            vars(module).update(vars(stand_ins))
