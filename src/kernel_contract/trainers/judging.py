"""What the hooks share: a verifier made from plain options, and second chances for unscored samples."""

import json
import os
import threading
import time
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

from kernel_contract.core.verdict import Verdict
from kernel_contract.env.episode import RETRIES, Episode, Rules
from kernel_contract.tasks.catalog import TaskLike
from kernel_contract.verifier import machine
from kernel_contract.verifier.parallel import by_group
from kernel_contract.verifier.public import Verifier

waiting = ThreadPoolExecutor(256)  # For verdicts. An event loop has few threads, and its trainer needs them.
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
    """A repeated pair is judged once."""
    seeds = {task: verifier.desk.group_seed(task) for task in dict.fromkeys(tasks)}
    asked = time.monotonic()

    def verdict_of(pair: tuple[TaskLike, str]) -> Verdict:
        held = time.monotonic() - asked  # There is a thread for each judge, so the batch's queue is here.
        verdict = Episode(verifier, pair[0], seeds[pair[0]], Rules()).judge(pair[1], insist=True)
        if verdict.queue_seconds is None:
            return verdict
        return verdict.model_copy(update={"queue_seconds": round(verdict.queue_seconds + held, 6)})

    distinct = list(dict.fromkeys(pairs := list(zip(tasks, replies, strict=True))))
    found = dict(zip(distinct, by_group(verdict_of, distinct, verifier.jobs, itemgetter(0)), strict=True))
    warn_of_unscored(found.values())
    return [found[pair] for pair in pairs]


def warn_of_unscored(verdicts: Iterable[Verdict]) -> None:
    for cause in {verdict.reason for verdict in verdicts if verdict.reward is None}:
        warnings.warn(f"a sample is unscored after {RETRIES} retries: {cause}", stacklevel=3)
