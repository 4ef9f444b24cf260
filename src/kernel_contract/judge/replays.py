"""Replay a reference's calls from CUDA graphs. A loop over tokens is otherwise bound by the host's launches."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from cachetools import LRUCache
from torch.utils._pytree import tree_flatten, tree_map_only

from kernel_contract.core.calls import Results
from kernel_contract.core.tensors import leaves

_MOST_BYTES, _LEAST_BYTES = 3 << 30, 16 << 20  # Of all graphs' arguments and results, and as one graph is counted.
ROOM_BYTES = 2 * _MOST_BYTES  # With their working memory.
_side_stream = cache(torch.cuda.Stream)  # cuBLAS keeps a workspace for each.


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    arguments: list[torch.Tensor]
    results: Results

    @property
    def nbytes(self) -> int:
        return min(max(sum(x.nbytes for x in self.arguments + self.results.tensors), _LEAST_BYTES), _MOST_BYTES)

    def replay(self, arguments: list[torch.Tensor]) -> Results:
        for own, given in zip(self.arguments, arguments, strict=True):
            own.copy_(given)
        self.graph.replay()
        found = self.results
        return Results(found.outline, [y.clone() for y in found.outputs], [y.clone() for y in found.gradients])


class Replays:
    def __init__(self) -> None:
        self._graphs = LRUCache[Hashable, _Graph](_MOST_BYTES, getsizeof=lambda graph: graph.nbytes)
        self._waits: dict[Hashable, bool] = {}  # For each call that has been watched, and so has loaded its kernels.

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()

    def call(self, function: Callable[[Any], Results], arguments: Any, about: Hashable) -> Results:
        """`function` reads no tensor but its arguments, and writes none of them. `about` is all else that it reads."""
        flat, structure = tree_flatten(arguments)
        tensors = leaves(flat)
        if not all(x.is_cuda and x.is_contiguous() for x in tensors):
            return function(arguments)
        key = about, str(structure), *((x.shape, x.dtype) if isinstance(x, torch.Tensor) else repr(x) for x in flat)
        if key not in self._graphs:
            if self._waits.get(key, True):
                return self._watched(function, arguments, key)
            self._graphs[key] = self._record(function, arguments)
        return self._graphs[key].replay(tensors)

    def _watched(self, function: Callable[[Any], Results], arguments: Any, key: Hashable) -> Results:
        """A call that waits for the device may branch on its values, and is never recorded."""
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                results = function(arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self._waits[key] = self._waits.get(key) or any("called a synchronizing" in str(w.message) for w in raised)
        return results

    def _record(self, function: Callable[[Any], Results], arguments: Any) -> _Graph:
        own, graph = tree_map_only(torch.Tensor, torch.empty_like, arguments), torch.cuda.CUDAGraph()
        # They share their working memory, so a graph's results last only until the next replay of any.
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        with torch.cuda.stream(_side_stream()):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                results = function(own)
            finally:
                graph.capture_end()
        return _Graph(graph, leaves(own), results)
