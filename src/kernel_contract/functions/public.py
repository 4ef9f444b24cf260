"""The verifier as a kernel author's test."""

import inspect
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from kernel_contract.core.contract import Contract
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.verdict import Verdict
from kernel_contract.functions.writing import write
from kernel_contract.reporting.terminal import show
from kernel_contract.tasks.catalog import TaskLike
from kernel_contract.verifier.public import Verifier

_MOST_WARM = 2
_warm: dict[str, Verifier] = {}
_lock = threading.Lock()
_root = cache(lambda: tempfile.TemporaryDirectory(prefix="kcontract-functions-"))


def _verifier(options: dict[str, Any]) -> Verifier:
    bound = inspect.signature(Verifier).bind(**options)
    bound.apply_defaults()
    with _lock:
        _warm[key] = verifier = _warm.pop(key := repr(bound.arguments), None) or Verifier(**options)
        oldest = _warm.pop(next(iter(_warm))) if len(_warm) > _MOST_WARM else None
    if oldest:
        oldest.close()
    return verifier


def _parted(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The contract's keys, and the verifier's options. A `baseline` with a colon is the contract's."""
    known = inspect.signature(Verifier).parameters.keys() - {"ray_address", "ray_gpus"}
    if unknown := sorted(options.keys() - known - Contract.model_fields.keys() - {"contract"}):
        raise TypeError(f"{unknown[0]} is neither a key of a task's contract nor an option of a local Verifier")
    own = {name: value for name, value in options.items() if name in known}
    own.pop("baseline" if ":" in str(own.get("baseline")) else "", None)
    keys = {name: value for name, value in options.items() if name not in (*own, "contract")}
    return dict(options.get("contract") or {}) | keys, own


def check_function(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Any,
    seed: int | None = None,
    counterexample: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Verdict:
    """Judge `candidate` against `reference`, starting from example `inputs`. Either may be a function or a module.

    `options` are those of `Verifier` and the keys of a task's `contract`. Gradients are checked for the inputs that
    require them. If a gate fails, its tensors are saved in the file `counterexample`. The judge stays warm for the next
    call. Raises TypeError or ValueError for arguments that cannot be checked.
    """
    contract, options = _parted(options)
    if counterexample:
        Path(counterexample).parent.mkdir(parents=True, exist_ok=True)
    verifier = _verifier(options)
    problem, own = write(candidate, reference, list(inputs), contract, Path(_root().name, str(threading.get_ident())))
    verdict = verifier.desk.judge(problem, own, verifier.desk.private_seed() if seed is None else int(seed)).verdict
    if verdict.failures:  # Its folder stays until this process ends, for `counterexample_tensors`.
        (problem.parent / "kept").touch()
        if counterexample:
            Path(counterexample).write_bytes(verifier.desk.reproduce(verdict, None, problem))
    elif not (problem.parent / "kept").exists():
        shutil.rmtree(problem.parent)
    return verdict


def assert_contract(
    candidate: Callable[..., Any], reference: Callable[..., Any], *inputs: Any, **options: Any
) -> Verdict:
    """As `check_function`, untimed by default. Unless it passes, raises an AssertionError that has the `verdict`."""
    __tracebackhide__ = True
    options.setdefault("baseline", "none")
    verdict = check_function(candidate, reference, *inputs, **options)
    if verdict.outcome != "pass":
        show(verdict, Console(file=(text := io.StringIO()), width=120, markup=False, highlight=False, emoji=False))
        error = AssertionError(f"{verdict.outcome}: {verdict.reason}\n{text.getvalue()}seed={verdict.seed}")
        vars(error)["verdict"] = verdict
        raise error
    return verdict


def counterexample_tensors(
    verdict: Verdict, gate: str | None = None, *, task: TaskLike | None = None
) -> dict[str, Any]:
    """The tensors on which a gate failed, by default the first, on the host.

    Give `task` if the verdict's own no longer names it. Raises ValueError if they cannot be made again.
    """
    wanted = {"profile": verdict.profile, "tf32": verdict.tf32}
    here = "cuda" if torch.cuda.is_available() else "cpu"
    with _lock:
        settings = {verifier: verifier.desk.settings for verifier in _warm.values()}
    fitting = (
        verifier
        for verifier, each in settings.items()
        if each.model_dump(include={*wanted}) == wanted
        if each.device.replace("auto", here).startswith(verdict.device or here)
    )
    verifier = next(fitting, None) or _verifier(wanted | {"device": verdict.device or here})
    try:
        return dict(torch.load(io.BytesIO(verifier.desk.reproduce(verdict, gate, task)), weights_only=False))
    except Unscorable as cause:
        raise ValueError(str(cause)) from None
