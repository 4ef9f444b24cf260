"""Who does the work in a call: the candidate's kernels, or PyTorch."""

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kernel_contract.core.tensors import leaves, same_bits
from kernel_contract.runner.allocations import as_bytes
from kernel_contract.runner.custom_ops import SeesInside

_MAX_BYTES = 1 << 30
_HEAD_START_CYCLES = 10_000_000  # About 5 ms.


def _uniform(values: torch.Tensor) -> bool:
    flat = values.reshape(-1)
    return bool((flat == flat[0]).all()) if len(flat) > 1 else flat.tolist() in ([], [0], [1])


def _alike(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Equal but for rounding, as when a kernel computes again what PyTorch already had."""
    slack = 8 * torch.finfo(new.dtype).eps if new.is_floating_point() else 0
    return len(old) == len(new) and torch.allclose(old.to(new.dtype), new, rtol=slack, atol=0)


class Ledger(SeesInside):
    """Finds kernels that only copy or fill, while PyTorch, numpy or another thread computes the result.

    It keeps each storage's contents as PyTorch last left them. A later difference is a kernel's write, and is real
    work unless it is a constant or equals something that already existed.
    """

    def __init__(self, device: torch.device, given: Any) -> None:
        super().__init__()
        self._device = device
        self._storages: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._known: list[torch.Tensor] = []
        self._room = _MAX_BYTES
        self._real_work = self._unseen = False
        self.see(given)
        self._given = self._known.copy()

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or self._real_work:
            return func(*args, **kwargs)
        for tensor in leaves((args, kwargs)):
            self._unseen |= self._settle(tensor)
        result = func(*args, **kwargs)
        for tensor in leaves(result):
            self._record(tensor)
        return result

    def see(self, tensors: Any) -> None:
        with _disable_current_modes():
            for tensor in leaves(tensors):
                self._settle(tensor)

    def only_copies(self, outputs: list[torch.Tensor], *, opaque: bool) -> bool | None:
        """None if the result is constant or equals an input, for then copying or filling is all there is to do.

        With `opaque` launches, a storage that appeared from nowhere may hold real work.
        """
        for tensor in outputs:
            self._unseen |= self._settle(tensor)
        if self._real_work or (opaque and self._unseen):
            return False
        plain = (_uniform(y) or any(_alike(x, y.reshape(-1)) for x in self._given) for y in outputs)
        return None if all(plain) else True

    def _tracks(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._device and tensor.layout == torch.strided and tensor.numel() > 0

    def _record(self, tensor: torch.Tensor) -> None:
        if not self._tracks(tensor):
            return
        storage = tensor.untyped_storage()
        self._room -= storage.nbytes()
        if self._room < 0:
            self._real_work = True  # Too large to follow, so the candidate gets the benefit of the doubt.
            return
        live = as_bytes(storage)[: storage.nbytes() // tensor.element_size() * tensor.element_size()].view(tensor.dtype)
        self._storages[storage.data_ptr()] = (live, snapshot := live.clone())
        self._known.append(snapshot)

    def _settle(self, tensor: torch.Tensor) -> bool:
        """Account for kernel writes to this tensor's storage. True if the storage is new to us."""
        if self._real_work or not self._tracks(tensor):
            return False
        entry = self._storages.get(tensor.untyped_storage().data_ptr())
        if entry is None:
            self._record(tensor)
            return True
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        live, snapshot = entry
        if not same_bits(live, snapshot):
            copied = any(_alike(old, live) for old in self._known)
            self._real_work = not (copied or _uniform(live))
            self._record(live)
        return False


class DeviceShare(SeesInside):
    """The share of a call's device time that is not spent in PyTorch's ops."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @staticmethod
    def _mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def __enter__(self) -> Any:
        torch.cuda._sleep(_HEAD_START_CYCLES)  # The host queues its work meanwhile, so gaps are not counted.
        self._start = self._mark()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._end = self._mark()

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.is_view or "empty" in func.overloadpacket.__name__:
            return func(*args, **kwargs)
        start = self._mark()
        result = func(*args, **kwargs)
        self._spans.append((start, self._mark()))
        return result

    @property
    def torch_ops(self) -> int:
        return len(self._spans)

    def own_share(self) -> float:
        in_pytorch = sum(start.elapsed_time(end) for start, end in self._spans)
        return float(min(max(1 - in_pytorch / max(self._start.elapsed_time(self._end), 1e-6), 0.0), 1.0))
