"""Follow one call's data from storage to storage, and note who wrote each version of each.

Library operators are seen as they are called. A kernel's writes are the changes across its launch. Any other change
is the work of something hidden, such as numpy, Inductor or cuBLAS called from C++.
"""

import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kernel_contract.core.tensors import leaves
from kernel_contract.work import costs
from kernel_contract.work.costs import Cost
from kernel_contract.work.prints import Print

# "allowed" and "counted" are library operators. "blank" is memory that holds nothing of this call's.
Author = Literal["given", "blank", "copy", "allowed", "counted", "kernel", "hidden"]
_MOST_PRINTED_OPERATORS = 2000  # Each print waits for the device.


@dataclass(eq=False)
class Version:
    """A storage's contents, from one write to the next."""

    author: Author
    size: int
    written: float
    print: Print | None = None
    reads: list[tuple["Version", float]] = field(default_factory=list)  # For a kernel, all that it was handed.
    under: "Version | None" = None  # What shows where it wrote nothing.
    cost: Cost | None = None  # The results of one operator share it.


@dataclass
class _Tracked:
    storage: "weakref.ref[torch.UntypedStorage]"
    dtype: torch.dtype
    version: Version


def _followed(tensor: torch.Tensor) -> bool:
    dense = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.layout == torch.strided
    return dense and not tensor.is_meta and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


class Ledger:
    def __init__(
        self, free: Collection[str], *, watch: bool, by_address: bool = False, rehearsal: "Ledger | None" = None
    ) -> None:
        """`free` is from `costs.free_of_charge`. Without `watch`, only library operators are expected to write.

        With `by_address`, kernels may reach tensors that are not among their arguments.
        `rehearsal` saw a call on other values. It knows the workspaces and the constants.
        """
        self.free, self.by_address, self._watch = free, by_address, watch
        self.versions: list[Version] = []
        self.given: list[tuple[Version, torch.Tensor]] = []
        self.on_host: list[tuple[Version, float]] = []  # What the host code has looked at.
        self.replayed: list[Cost] = []  # The operators inside CUDA graphs.
        self.opaque = False  # Some launch did not show its arguments.
        self.constants = {v.print.key for v in rehearsal.versions if v.print} if rehearsal else set()
        self._tracked: dict[int, _Tracked] = {}
        self._handed: list[tuple[_Tracked, Version, float]] = []
        self._operators, self._lock = 0, threading.RLock()
        for address, old in rehearsal._tracked.items() if rehearsal else ():
            blank = Version("blank", old.version.size, 0, old.version.print)
            self._tracked[address] = _Tracked(old.storage, old.dtype, blank)

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        with self._lock, _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            yield

    def give(self, tensors: Any) -> None:
        """The inputs and parameters."""
        with self._unseen():
            for tensor in {x.untyped_storage().data_ptr(): x for x in leaves(tensors) if _followed(x)}.values():
                self.given.append((self._write(tensor, "given", printed=self._watch), tensor))

    def current(self, tensors: Any) -> list[tuple[Version, float]]:
        with self._unseen():
            return [(self._settle(x, printed=self._watch).version, x.numel()) for x in leaves(tensors) if _followed(x)]

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one of PyTorch's."""
        if costs.only_looks(func):
            return func(*args, **kwargs)
        kind = costs.kind_of(costs.name_of(func))
        self._operators += 1
        printed = self._watch and self._operators <= _MOST_PRINTED_OPERATORS
        with self._unseen():
            tensors = [x for x in leaves((args, kwargs)) if _followed(x)]
            before = {id(x): self._settle(x, printed=printed and kind != "allocation").version for x in tensors}
        result = func(*args, **kwargs)
        with self._unseen():
            cost, read, written = costs.of(func, args, kwargs, result)
            reads = [(before[id(x)], count) for x, count in read if id(x) in before]
            if isinstance(result, bool | int | float):
                self.on_host += reads
            author = self._author(kind, cost)
            for tensor in filter(_followed, written):
                version = self._write(tensor, author, printed=printed, under=before.get(id(tensor)))
                version.reads, version.cost = reads, cost
                version.written = min(version.written, cost.written) if cost else version.written
                if not tensor.is_cuda and any(x.is_cuda for x, _ in read):
                    self.on_host.append((version, tensor.numel()))
        return result

    def _author(self, kind: costs.Kind, cost: Cost | None) -> Author:
        if cost is None or kind == "allocation":
            return "blank"
        if kind == "copy" and kind in self.free:
            return "copy"
        return "allowed" if cost.name in self.free or (kind in self.free and not cost.steps) else "counted"

    def before_launch(self, arguments: Any = None) -> None:
        """Without `arguments`, the kernel may touch any storage."""
        with self._unseen():
            self._wait()
            self.opaque |= arguments is None
            tensors = leaves([x if isinstance(x, torch.Tensor) else getattr(x, "base", x) for x in arguments or ()])
            handed = [(self._settle(x, printed=not self.by_address), x.numel()) for x in tensors if _followed(x)]
            if arguments is None or self.by_address:
                live = [each for each in self._tracked.values() if (storage := each.storage()) and storage.nbytes()]
                handed = [(self._refresh(each, "hidden"), each.version.size) for each in live]
            self._handed = [(each, each.version, count) for each, count in handed]

    def after_launch(self) -> None:
        with self._unseen():
            self._wait()
            reads = [(version, count) for _, version, count in self._handed]
            for each, version, _ in self._handed:
                if each.version is version and self._refresh(each, "kernel").version is not version:
                    each.version.reads = reads
            self._handed = []

    def _wait(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # Other streams may be at work.

    def _write(self, tensor: torch.Tensor, author: Author, *, printed: bool, under: Version | None = None) -> Version:
        storage, dtype = tensor.untyped_storage(), tensor.real.dtype if tensor.is_complex() else tensor.dtype
        print = Print.of(storage, dtype) if printed else None
        version = Version(author, storage.nbytes() // tensor.element_size(), tensor.numel(), print, under=under)
        self._tracked[storage.data_ptr()] = _Tracked(weakref.ref(storage), dtype, version)
        self.versions.append(version)
        return version

    def _settle(self, tensor: torch.Tensor, *, printed: bool) -> _Tracked:
        address = tensor.untyped_storage().data_ptr()
        if (tracked := self._tracked.get(address)) is None or tracked.storage() is None:
            self._write(tensor, "hidden" if self._watch else "blank", printed=self._watch)
            return self._tracked[address]
        return self._refresh(tracked, "hidden") if printed else tracked

    def _refresh(self, tracked: _Tracked, author: Author) -> _Tracked:
        """If the storage has changed, `author` changed it."""
        old = tracked.version
        if (storage := tracked.storage()) is not None:
            print = Print.of(storage, tracked.dtype, old.print)
            if old.print is None:
                old.print = print
            elif written := print.changed_since(old.print):
                tracked.version = Version(author, old.size, written, print, under=old)
                self.versions.append(tracked.version)
        return tracked
