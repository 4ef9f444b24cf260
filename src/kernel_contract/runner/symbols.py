"""Put a function of ours in the place of one that a shared library exports, and see which libraries called it."""

import ctypes
import mmap
from ctypes import byref, c_char_p, c_uint64, c_void_p

from kernel_contract.sandbox.syscalls import libc

_WITH_SYMBOL_ENTRY, _VALUE_OFFSET = 1, 8  # RTLD_DL_SYMENT, and st_value in an Elf64_Sym.
_MOST_FRAMES = 64


class _Place(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("address", c_void_p))


def address_of(function: object) -> int:
    return ctypes.cast(function, c_void_p).value or 0  # type: ignore[arg-type]


def redirect(library: ctypes.CDLL, name: str, address: int) -> None:
    """For whoever looks the name up from now on. It changes this process's copy of the library's symbol table."""
    old, entry = address_of(library[name]), c_void_p()
    libc("dladdr1", old, byref(_Place()), byref(entry), _WITH_SYMBOL_ENTRY)
    if entry.value:
        value = entry.value + _VALUE_OFFSET
        page = value - value % mmap.PAGESIZE
        libc("mprotect", page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        c_uint64.from_address(value).value += address - old
    if address_of(library[name]) != address:
        raise OSError(f"{name} cannot be redirected")


def callers() -> set[str]:
    """The file names of the libraries on this thread's stack."""
    frames, found = (c_void_p * _MOST_FRAMES)(), set()
    for frame in frames[: libc("backtrace", frames, _MOST_FRAMES)]:
        if libc("dladdr", c_void_p(frame), byref(place := _Place())) and place.file:
            found.add(place.file.decode(errors="replace").rpartition("/")[2])
    return found
