"""Files that survive a kill or a power cut at any moment."""

import fcntl
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kernel_contract.runs.folder import is_whole
from kernel_contract.runs.records import RunError

_STEP = 1 << 20


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock_folder(folder: Path) -> int:
    """Become its only writer, until the descriptor is closed. Raises RunError."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise RunError(f"another process is writing to {folder}") from None
    except OSError:
        pass  # Some network file systems have no locks.
    return descriptor


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def replace_file(path: Path, parts: Iterable[bytes]) -> None:
    with replacing(path) as file:
        file.writelines(parts)


class Journal:
    """JSON Lines, only ever appended to. Opening it cuts off a half-written last line."""

    def __init__(self, path: Path) -> None:
        self._file, self._lock = path.open("a+b", buffering=0), threading.Lock()
        sync_folder(path.parent)
        start, tail = self._file.seek(0, os.SEEK_END), b""
        while start and b"\n" not in tail:
            size = min(start, _STEP)
            start -= size
            tail = os.pread(self._file.fileno(), size, start) + tail
        if last := tail.rpartition(b"\n")[2]:
            if is_whole(last):
                self._file.write(b"\n")
            else:
                self._file.truncate(start + len(tail) - len(last))

    def append(self, line: str, *, sync: bool = True) -> int:
        """Gives the line's offset. Without `sync` it survives a kill, and a power cut only after the next sync."""
        with self._lock:
            offset, rest = self._file.seek(0, os.SEEK_END), memoryview(f"{line}\n".encode())
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                self._file.truncate(offset)
                raise
            if sync:
                os.fsync(self._file.fileno())
            return offset

    def close(self) -> None:
        with self._lock, self._file:
            os.fsync(self._file.fileno())
