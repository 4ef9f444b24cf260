"""Raw Linux calls that Python does not wrap, or not in every build: conda's has no `os.memfd_create`."""

import ctypes
import fcntl
import os
from typing import Any

PR_SET_PDEATHSIG = 1
PR_SET_SECCOMP = 22
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)


def libc(name: str, *args: Any) -> int:
    result: int = getattr(_libc, name)(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def prctl(option: int, value: int, pointer: Any = 0) -> None:
    libc("prctl", option, value, pointer, 0, 0)


def memory_file_of_fixed_size(size: int) -> int:
    descriptor = libc("memfd_create", b"arena", _MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SEAL | _F_SEAL_SHRINK | _F_SEAL_GROW)
    return descriptor
