"""Watch a reference's indices. On a GPU, one that is out of range would cost the judge its CUDA context."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_contract.numerics.operators import name_of

_BY_SUBSCRIPT = frozenset({"index", "index_put", "_index_put_impl"})
_ALONG_AN_AXIS = frozenset(
    "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_reduce".split()  # noqa: SIM905
)
INDEXING = _BY_SUBSCRIPT | _ALONG_AN_AXIS | {"embedding"}
OVERWRITING = frozenset({"index_copy", "index_put", "scatter"})


class OutOfRange(IndexError):
    pass


def _ranges(name: str, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of indices, the least that it may hold, and the size that it must stay under."""
    if name == "embedding":
        yield args[1], 0, len(args[0])
    elif name in _ALONG_AN_AXIS and args[0].dim():
        yield args[2], 0, args[0].shape[args[1]]
    elif name in _BY_SUBSCRIPT:
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.dim() if is_mask else 1


def _writes_twice(name: str, args: Any) -> bool:
    """PyTorch leaves open which value stays."""
    if name == "scatter":
        several = isinstance(args[3], torch.Tensor) and args[2].dim() > 0
        return several and not args[2].sort(args[1]).values.diff(dim=args[1]).all()
    if name == "index_copy":
        indices = [args[2]]
    elif name == "index_put" and args[2].numel() > 1 and not any(args[3:]):
        indices = [index for index in args[1] if index is not None]
    else:
        return False
    if any(index.dtype in (torch.bool, torch.uint8) or not index.numel() for index in indices):
        return False
    places = indices[0].long()
    for index in indices[1:]:
        places = places * (index.max() - index.min() + 1) + index
    return len(places.unique()) < places.numel()


class InRange(TorchDispatchMode):
    writes_twice = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, least, size in _ranges(name_of(func), args):
            for end in torch.stack(index.aminmax()).tolist() if index.numel() else ():
                if not least <= end < size:
                    raise OutOfRange(f"index {end} is out of range for an axis of size {size}")
        if "reduce" not in (kwargs or {}):
            self.writes_twice = self.writes_twice or _writes_twice(name_of(func), args)
        return func(*args, **(kwargs or {}))
