"""A runner and its rehearsal share a compile cache. Let them agree on its keys, and seldom both compile one kernel."""

import fcntl
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.jit import DependenciesFinder, JITFunction

# A rehearsal has a low priority and may be starved, while the wait counts against the candidate's time limit.
_MOST_WAIT_SECONDS, _POLL_SECONDS = 3.0, 0.005


def install() -> None:
    update_hash, compile_now = DependenciesFinder._update_hash, JITFunction._do_compile

    def callee_first(finder: Any, callee: Any) -> None:
        callee.cache_key  # noqa: B018 - else a kernel's key depends on whether another has used this helper before
        update_hash(finder, callee)

    def after_any_other(function: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        until = time.monotonic() + _MOST_WAIT_SECONDS
        while True:
            with claim(function, key) as free:
                if free or time.monotonic() > until:
                    return compile_now(function, key, *args, **kwargs)
            time.sleep(_POLL_SECONDS)

    DependenciesFinder._update_hash, JITFunction._do_compile = callee_first, after_any_other


@contextmanager
def claim(function: Any, key: Any) -> Iterator[bool]:
    """Gives False if another process is compiling this kernel. Where there are no locks, both do."""
    place, free = zlib.crc32(f"{function.cache_key}{key}".encode()), True
    with ExitStack() as held:
        with suppress(OSError):
            (folder := Path(knobs.cache.dir)).mkdir(exist_ok=True)
            file = held.enter_context((folder / "compiling").open("ab"))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
            except BlockingIOError:
                free = False
        yield free
