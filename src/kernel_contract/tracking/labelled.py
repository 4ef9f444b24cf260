"""A verdict with what it is filed under: its task's split, level and family, and its place in an episode."""

import ast
import os
from contextlib import suppress
from functools import lru_cache
from typing import Any

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.verdict import Verdict
from kernel_contract.tasks.catalog import level_by_folder, locate, read_task
from kernel_contract.tasks.declared import declared, declared_at_start
from kernel_contract.tasks.families import classify


class Labelled(Verdict):
    """A run folder's entries have these names too, so they bring their own labels."""

    split: str | None = None
    level: int | None = None
    family: str | None = None
    model: str = ""  # Two models' rollouts are never one group.
    episode: str | None = None
    turn: int | None = None
    best_reward: float | None = None
    is_check: bool = False  # Made through a tool, and not paid.
    repeats: str | None = None
    completion: str = ""


def labelled(verdict: Verdict, **labels: Any) -> Labelled:
    """A label of None is not given."""
    fields: dict[str, Any] = vars(verdict) | {name: value for name, value in labels.items() if value is not None}
    return Labelled.model_construct(**fields)


def with_task(verdict: Verdict, task: str | None = None) -> Labelled:
    """Fills in the labels that it lacks from `task`, an id, path or source, or else from the verdict's own."""
    sample = labelled(verdict)
    if sample.split and sample.family and sample.level:
        return sample
    found = _about(task or sample.task, sample.task_digest)
    found = found | {"level": found.get("level") or level_by_folder(sample.task)}
    return sample.model_copy(update={name: value for name, value in found.items() if not getattr(sample, name)})


@lru_cache(maxsize=4096)
def _about(task: str, digest: str | None) -> dict[str, Any]:
    with suppress(Unscorable, SyntaxError, ValueError, RecursionError):
        if "\n" in task or os.path.isfile(locate(task)):  # noqa: PTH113 - never raises
            source = read_task(task)[1]
            if digest in (None, digest_of(source)):  # A mere label may be another task's name.
                told = declared_at_start(source) or declared(ast.parse(source))
                family = told.family or classify(source)[1]
                return {"split": told.split, "level": told.level, "family": family, "task_digest": digest_of(source)}
    return {"split": "unknown", "family": "other"}
