"""Watch the PyTorch ops of one call: poison fresh memory, fence it with guard bands, and note trips to the host."""

import zlib
from functools import cache
from typing import Any

import torch

from kernel_contract.core import stretches
from kernel_contract.core.stretches import Stretch
from kernel_contract.core.tensors import POISON, Flag
from kernel_contract.runner.custom_ops import SeesInside
from kernel_contract.runner.launches import capturing

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FACTORIES = _UNINITIALISED | {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "full", "full_like", "new_full"}
_ZEROING = {"zeros", "zeros_like", "new_zeros", "zero_", "fill_", "full", "full_like", "new_full"}
_MAX_TOTALS, _MAX_TOTAL_BYTES = 16, 64 << 20
# A few scalars may steer the host code. More than this is data.
MAX_HOST_ELEMENTS = 64
_GUARD_BYTES = 4096
# A read past the end must show in any reduction, and through a weight of zero: so huge values of both signs, and NaN.
# No arithmetic gives that NaN, and no other memory holds it, so a stray write changes it.
_GUARD_WORDS = (0x7F7F, 0x7FFB, 0xFF7F)
_WIDEST = 8  # Bytes of an element.
_MAX_GUARDED_BYTES = 256 << 20


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)  # type: ignore[call-overload]


def _fill(data: torch.Tensor, pattern: int) -> None:
    even = len(data) // 2 * 2
    data[:even].view(torch.int16).fill_(pattern)
    if even < len(data):
        data[even:].fill_(pattern & 0xFF)


@cache
def _guard(device: torch.device) -> torch.Tensor:
    """Each word fills an element of any dtype. A band can be cut from it at any of the first few."""
    period = b"".join(word.to_bytes(2, "little") * (_WIDEST // 2) for word in _GUARD_WORDS)
    return torch.frombuffer(bytearray(period * (_GUARD_BYTES // len(period) + 2)), dtype=torch.uint8).to(device)


def _bands(fenced: torch.Tensor) -> list[Stretch]:
    return [Stretch(fenced.data_ptr() + at, _GUARD_BYTES) for at in (0, len(fenced) - _GUARD_BYTES)]


class Allocations(SeesInside):
    def __init__(self, device: torch.device, pattern: int = POISON) -> None:
        super().__init__()
        self.host_elements = 0
        self._names: set[str] = set()
        self._device, self._pattern, self._guard = device, pattern, _guard(device).data_ptr()
        self._guarded: list[tuple[torch.Tensor, Stretch]] = []
        self._zeroed: list[torch.Tensor] = []
        self._room = _MAX_GUARDED_BYTES

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if capturing():  # Whatever it adds to a graph would be timed.
            return result
        self._names.add(name := func.overloadpacket.__name__)
        if name in _FACTORIES and result.device == self._device and result.layout == torch.strided and result.numel():
            result = self._prepare(result, poison=name in _UNINITIALISED)
        if name in _ZEROING:
            small = result.nbytes <= _MAX_TOTAL_BYTES and len(self._zeroed) < _MAX_TOTALS
            if small and result.dtype == torch.float32 and result.layout == torch.strided:
                self._zeroed.append(result)
        elif name in ("_to_copy", "copy_"):
            source = args[name == "copy_"]
            if isinstance(source, torch.Tensor) and source.device.type == "cuda" and result.device.type == "cpu":
                self.host_elements += source.numel()
        elif name == "_local_scalar_dense" and args[0].device.type == "cuda":
            self.host_elements += 1
        return result

    def _prepare(self, tensor: torch.Tensor, *, poison: bool) -> torch.Tensor:
        data = tensor.untyped_storage()
        if poison:
            _fill(as_bytes(data), self._pattern)
        size = data.nbytes()
        if size + 2 * _GUARD_BYTES > self._room:
            return tensor
        self._room -= size + 2 * _GUARD_BYTES
        fenced = torch.empty(size + 2 * _GUARD_BYTES, dtype=torch.uint8, device=self._device)
        # So a read of one element meets each word at some shape, and a copy of one band seldom equals another.
        first = zlib.crc32(f"{size} {len(self._guarded)}".encode()) % len(_GUARD_WORDS)
        pattern = Stretch(self._guard + _WIDEST * first, _GUARD_BYTES)
        for band in _bands(fenced):
            stretches.copy(self._device, band.address, pattern)
        self._guarded.append((fenced, pattern))
        inner = fenced.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + size].copy_(data)
        return tensor.new_empty(0).set_(inner, 0, tensor.shape, tensor.stride())

    @property
    def operators(self) -> list[str]:
        return list(self._names - _FACTORIES - _ZEROING)

    def guards_broken(self) -> Flag:
        pairs = ((band, pattern.address) for fenced, pattern in self._guarded for band in _bands(fenced))
        return stretches.differ(self._device, pairs)

    def totals(self) -> list[int]:
        """For each fp32 buffer that was cleared, a checksum that ignores which program took which slot."""
        return [int(buffer.detach().view(torch.int32).sum()) for buffer in self._zeroed]
