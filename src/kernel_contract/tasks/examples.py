"""What a problem that was written from a plain function calls: its reference, and its example inputs at any size."""

import importlib
import sys
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

EXCERPT, CODE, EXAMPLES = "excerpt_of_your_code", "code", "examples.pt"
_on_path: dict[str, set[str]] = {}  # The one folder that is, with the packages in it.


@lru_cache(maxsize=16)
def _modules(folder: str) -> dict[str, ModuleType]:
    return {}


def excerpt(folder: str) -> Any:
    """Another check may have imported other versions of the same packages, so each folder keeps its own."""
    code = str(Path(folder, CODE))
    if code not in _on_path:
        if _on_path:
            other, tops = _on_path.popitem()
            sys.path[:] = [folder for folder in sys.path if folder != other]
            _modules(other).update(_unloaded(tops))
        _on_path[code] = {path.name.partition(".")[0] for path in Path(code).iterdir()}
        _unloaded(_on_path[code])
        sys.path.insert(0, code)
        sys.modules.update(_modules(code))
        importlib.invalidate_caches()
    return importlib.import_module(EXCERPT)


def _unloaded(tops: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}


@lru_cache(maxsize=2)
def _examples(folder: str) -> Any:
    with torch.device("cpu"):
        return torch.load(Path(folder, EXAMPLES), weights_only=True)


def fitted(folder: str, **sizes: int) -> list[Any]:
    """The examples, cut or repeated to these sizes."""
    stored, device = _examples(folder), torch.empty(0).device
    flat, structure = tree_flatten(stored["inputs"])
    for place, (x, dims, (bounds, gap, grows)) in enumerate(zip(flat, stored["dims"], stored["bounds"], strict=True)):
        if not isinstance(x, torch.Tensor):
            flat[place] = sizes[dims[0]] if dims else x
            continue
        order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
        x = x.to(device, copy=True)
        for dim, name in enumerate(dims):
            if name and sizes[name] != x.shape[dim]:
                x = x.index_select(dim, torch.arange(sizes[name]) % x.shape[dim])
        if bounds and sizes != stored["sizes"]:  # Indices and lengths follow the size that they point into.
            x = _stretched(x, min(sizes[name] for name in bounds) - gap, grows=grows)
        flat[place] = x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])
    return list(tree_unflatten(flat, structure))


def _stretched(x: torch.Tensor, most: int, *, grows: bool) -> torch.Tensor:
    """The highest becomes `most`. Zeros and negative marks stay, and nothing else becomes 0 if it need not."""
    highest = x.max().clamp(min=1)
    scaled = x.long() * (most if grows else highest.clamp(max=most)) // highest
    lowest = x.min()
    from_the_end = x.where(x < 0, lowest).max() != lowest  # One negative value is a mark, and several are indices.
    x = x.where(~from_the_end, x.clamp(min=-most - 1))
    return x.where(x <= 0, scaled.clamp(min=min(most, 1)).to(x.dtype))
