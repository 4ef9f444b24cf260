"""A curriculum on disk: each seen task's recent rewards, in the order in which the tasks were first seen."""

import json
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from kernel_contract.core.errors import BadOption, first_fault
from kernel_contract.runs.journal import replace_file

Window = tuple[float | None, ...]
_SCHEMA = 1


class _Header(BaseModel):
    version: int = Field(alias="schema", ge=1)


class _Body(BaseModel):
    rewards: dict[str, Annotated[tuple[FiniteFloat | None, ...], Field(min_length=1)]]


def write(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, [json.dumps(content, separators=(",", ":")).encode()])


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise BadOption(f"{path} is damaged, or is not a curriculum: {error}") from None


def content(windows: dict[str, Window]) -> dict[str, Any]:
    return {"schema": _SCHEMA, "rewards": windows}


def windows(content: Any, tasks: Collection[str], origin: str) -> dict[str, Window]:
    """Of those of `tasks` that the content knows, under their present ids."""
    try:
        if (version := _Header.model_validate(content).version) > _SCHEMA:
            raise BadOption(f"{origin} has schema {version}, which is newer than {_SCHEMA}; upgrade to read it")
        stored = _Body.model_validate(content).rewards
    except ValidationError as error:
        raise BadOption(f"{origin} is damaged, or is not a curriculum: {first_fault(error)}") from None
    ids = _present_ids(stored, tasks)
    if stored and not ids:
        warnings.warn(f"{origin} knows none of these tasks, so the curriculum starts afresh", stacklevel=4)
    return {ids[task]: window for task, window in stored.items() if task in ids}


def _present_ids(stored: Collection[str], tasks: Collection[str]) -> dict[str, str]:
    """A task that has moved is known by the shortest end of its path that names one task, then and now."""
    found = {task: task for task in stored if task in tasks}
    old, new = ([task for task in each if task not in found] for each in (stored, tasks))
    for depth in range(1, max((task.count("/") for task in old), default=-1) + 2):
        then, now, old, new = _by_end(old, depth), _by_end(new, depth), [], []
        for end in then.keys() & now.keys():
            if len(then[end]) == len(now[end]) == 1:
                found[then[end][0]] = now[end][0]
            else:
                old += then[end]
                new += now[end]
    return found


def _by_end(tasks: Iterable[str], depth: int) -> dict[tuple[str, ...], list[str]]:
    groups = defaultdict(list)
    for task in tasks:
        groups[tuple(task.rsplit("/", depth)[-depth:])].append(task)
    return groups
