"""Start one of our own modules in a new interpreter, with a socket to it."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import IO

from kernel_contract.core.errors import shorten

_TAIL_BYTES = 400
# The child finds packages where its parent does, without PYTHONPATH and without the working folder.
_BOOT = (
    "import sys, json; sys.path[:] = json.loads(sys.argv[1]); import importlib, socket; "
    "importlib.import_module(sys.argv[2]).main(socket.socket(fileno=int(sys.argv[3])))"
)


def launch(
    module: str, log: IO[bytes], environment: Mapping[str, str] | None = None
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Run `module.main(socket)`. Plain `subprocess` works inside daemonic workers, where `multiprocessing` does not."""
    ours, theirs = socket.socketpair()
    path = json.dumps([entry for entry in sys.path if entry])
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, path, module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours


def last_output(log: IO[bytes]) -> str:
    start = max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0)
    return shorten(os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace"), _TAIL_BYTES)
