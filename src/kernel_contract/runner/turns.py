"""Tell the judge how much of the GPU a call needs, so that compiling keeps no other judge from timing."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch.utils import cpp_extension
from triton.runtime import build
from triton.runtime.jit import JITFunction

from kernel_contract.sandbox import wire
from kernel_contract.sandbox.protocol import Need, Reply

_COMPILERS = (
    (JITFunction, "_do_compile"),
    (build, "_build"),
    (convert_frame, "_compile"),
    (cpp_extension, "_jit_compile"),
)


class Turns:
    def __init__(self, channel: socket.socket, on_gpu: bool) -> None:
        self._channel, self._on_gpu = channel, on_gpu
        self._need: Need | None = None  # None while the judge is not listening for it.
        for owner, name in _COMPILERS:
            if hasattr(owner, name):  # They are private. Without them, compiling only holds up timing.
                setattr(owner, name, self._off_device(getattr(owner, name)))

    def listen(self, listening: bool) -> None:
        self._need = "shared" if listening else None

    def _off_device(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with self.needing("none"):
                return function(*args, **kwargs)

        return wrapped

    @contextmanager
    def needing(self, need: Need) -> Iterator[None]:
        # Autograd's threads are dummies to Python, and the main thread waits for them. Others run beside it.
        before, thread = self._need, threading.current_thread()
        in_line = thread is threading.main_thread() or isinstance(thread, threading._DummyThread)
        if before in (None, need) or not in_line or (self._on_gpu and torch.cuda.is_current_stream_capturing()):
            yield
            return
        assert before
        self._ask(need)
        try:
            yield
        finally:
            self._ask(before)

    def _ask(self, need: Need) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        wire.send(self._channel, Reply(needs=need).model_dump_json().encode())
        wire.receive(self._channel)
        self._need = need
