"""Code that a user adds, such as a gate or a reward: loading it from a file, and telling one version from another."""

import inspect
import os
import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.errors import BadOption, describe

_PLAIN = (str, int, float, tuple, type(None))


def resolve(given: Any, what: str) -> tuple[Any, str]:
    """The object, and a hash of its code. Text is FILE:NAME."""
    if not isinstance(given, str | os.PathLike):
        return given, digest_of(_code(given))
    path, _, name = os.fspath(given).rpartition(":")
    if not path or not name.isidentifier():
        raise BadOption(f"{what} must be given as FILE:NAME, and is {os.fspath(given)}")
    try:
        with redirect_stdout(sys.stderr):  # That may be MCP's, or hold JSON.
            text, defined = Path(path).read_bytes(), runpy.run_path(path)
    except (Exception, SystemExit) as error:
        raise BadOption(f"{what} cannot be loaded from {path}: {describe(error)}") from None
    if name not in defined:
        raise BadOption(f"{what} cannot be loaded: {path} defines no {name}")
    return defined[name], digest_of(repr((text.splitlines(), name)))


def _code(thing: Any) -> str:
    """Its source and its plain settings. What it calls is not followed."""
    if isinstance(thing, partial):
        return _code(thing.func) + repr((thing.args, thing.keywords))
    named = inspect.isroutine(thing) or inspect.isclass(thing)
    settings = inspect.getclosurevars(thing).nonlocals if inspect.isfunction(thing) else getattr(thing, "__dict__", {})
    plain = {name: x for name, x in settings.items() if isinstance(x, _PLAIN) and not name.startswith("_")}
    try:
        return inspect.getsource(thing if named else type(thing)) + repr(plain)
    except (OSError, TypeError):  # It was typed at a prompt.
        return repr(cloudpickle.dumps(thing))
