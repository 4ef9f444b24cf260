"""What the hooks share: a verifier made from plain options, and second chances for unscored samples."""

import json
import os
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from kernel_contract.core.verdict import Verdict
from kernel_contract.tasks.catalog import TaskLike
from kernel_contract.verifier import machine
from kernel_contract.verifier.public import Verifier

_RETRIES = 2
_CACHED_VERDICTS = 4096
_shared: dict[str, Verifier] = {}
_lock = threading.Lock()


def new_verifier(url: str | None = None, **options: Any) -> Verifier:
    """A client of the server at `url`, or judges here. The ranks on a machine divide its room between them."""
    if url:
        from kernel_contract.serving.client import RemoteVerifier

        return RemoteVerifier(url, **options)
    if "jobs" not in options and not options.get("ray_address"):
        room = machine.room_for_judges(len(machine.gpus(options.get("device", "auto"))))
        options["jobs"] = max(room // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    options.setdefault("cache", _CACHED_VERDICTS)
    return Verifier(**options)


def shared_verifier(options: dict[str, Any]) -> Verifier:
    """One for each set of options in a process, for hooks that are plain functions."""
    key = json.dumps(options, sort_keys=True, default=repr)
    with _lock:
        if key not in _shared:
            _shared[key] = new_verifier(**options)
        return _shared[key]


def judge(verifier: Verifier, tasks: Sequence[TaskLike], replies: Sequence[str]) -> list[Verdict]:
    seed = verifier.desk.private_seed()
    verdicts = verifier.verify_batch(tasks, replies, seed=seed)
    for _ in range(_RETRIES):
        if again := [place for place, verdict in enumerate(verdicts) if verdict.reward is None]:
            retried = verifier.verify_batch([tasks[n] for n in again], [replies[n] for n in again], seed=seed)
            for place, verdict in zip(again, retried, strict=True):
                verdicts[place] = verdict
    for cause in {verdict.reason for verdict in verdicts if verdict.reward is None}:
        warnings.warn(f"a sample is unscored after {_RETRIES} retries: {cause}", stacklevel=2)
    return verdicts
