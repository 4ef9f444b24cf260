"""Find, filter and sample tasks. Files are parsed here and never run, so listing needs no PyTorch."""

import ast
import importlib.util
import os
import random
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import get_args

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.contract import Split
from kernel_contract.core.errors import Unscorable
from kernel_contract.tasks.declared import Declared, declared, declared_at_start
from kernel_contract.tasks.formats import definitions
from kernel_contract.tasks.formats.definition_source import as_source
from kernel_contract.tasks.remembered import Remembered

TaskLike = str | os.PathLike[str]
Sources = TaskLike | Iterable[TaskLike] | None

_SUITE = Path(__file__).with_name("suite")
SOLUTIONS = Path(__file__).with_name("solutions")


@dataclass(frozen=True)
class TaskInfo:
    """`id` is a built-in task's name or a file's path. It is what a verifier or an environment takes."""

    id: str
    split: str
    level: int | None
    family: str | None
    dtypes: tuple[str, ...]
    backward: bool
    summary: str


@dataclass(frozen=True)
class InlineTask:
    """A task that is in no file. Its path is only a label."""

    name: str
    source: str

    @classmethod
    def of(cls, source: str) -> "InlineTask":
        return cls(f"reference-{digest_of(source)}", source)

    def __fspath__(self) -> str:
        return self.name


@cache
def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SUITE.glob("[!_]*.py"))}


def as_task(given: TaskLike) -> TaskLike:
    """Text of several lines is a task's source."""
    return InlineTask.of(given.removeprefix("\ufeff")) if isinstance(given, str) and "\n" in given else given


def locate(task: TaskLike) -> Path:
    """Its file, if it has one."""
    files = (path for path in (Path(task), Path(task, definitions.FILE)) if os.path.isfile(path))  # noqa: PTH113 - never raises
    return next(files, built_in().get(os.fspath(task), Path(task)))


def read_task(task: TaskLike) -> tuple[str, str]:
    """The file's name and its source. A definition gives its own name, and a problem that is written from it."""
    if isinstance(task := as_task(task), InlineTask):
        return task.name, task.source
    path = locate(task)
    try:
        if path.suffix == ".json":
            return as_source(*definitions.read(path))
        with tokenize.open(path) as file:
            return path.name, file.read()
    except OSError as error:
        similar = get_close_matches(os.fspath(task), built_in(), 1)
        hint = f". Did you mean the built-in task {similar[0]}?" if similar else ""
        raise Unscorable(f"the problem {task} cannot be read: {error.strerror}{hint}") from None
    except (SyntaxError, ValueError) as error:
        raise Unscorable(f"the problem {task} is not Python source: {error}") from None


def _task_files(folder: Path) -> list[tuple[str, bytes | None]]:
    """Each with its text, unless it is a definition."""
    files = [(parent, name) for parent, _, names in os.walk(folder) for name in names if name[0] not in "_."]
    defined = set(map(str, definitions.find(folder))) if any(name.endswith(".json") for _, name in files) else set()
    found: list[tuple[str, bytes | None]] = [(path, None) for path in defined]
    for parent, name in files:
        path = f"{parent.rstrip('/')}/{name}".removeprefix("./")
        if name.endswith(".py") and (parent.removeprefix("./") not in defined) and os.path.isfile(path):  # noqa: PTH113
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - a Path costs more than the read
                text = file.read()
            # Candidates often carry a copy of get_inputs.
            found += [(path, text)] * (b"get_inputs" in text and b"ModelNew" not in text)
    return sorted(found, key=lambda each: natural_order(each[0]))


def _package_folders(name: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(name) if all(map(str.isidentifier, name.split("."))) else None
    except (ImportError, ValueError):
        return []
    return list(map(Path, spec.submodule_search_locations or ())) if spec else []


def _found(sources: Sources) -> Iterator[tuple[str, list[tuple[str, bytes | None]]]]:
    """Each source, and its tasks."""
    sources = built_in() if sources is None else sources
    for given in [sources] if isinstance(sources, str | os.PathLike) else sources:
        source, folders = os.fspath(given), []
        if "\n" not in source and not os.path.isfile(locate(source)):  # noqa: PTH113 - never raises
            folders = [Path(source)] if os.path.isdir(source) else _package_folders(source)  # noqa: PTH112
        files = [file for folder in folders for file in _task_files(folder)]
        if folders and not files:
            raise ValueError(
                f"{source} holds no task: none of its .py files defines get_inputs, and it has no definition"
            )
        yield source, files or [(source, None)]


def expand(sources: Sources) -> Iterator[str]:
    """Task ids. One that names nothing is passed on, so that whoever reads it reports the cause."""
    return (task for _, files in _found(sources) for task, _ in files)


def _whole(task: str) -> Declared:
    try:
        return declared(ast.parse(read_task(task)[1]))
    except (Unscorable, SyntaxError, ValueError) as error:
        raise ValueError(f"{task}: {error}") from None


def _described(sources: Sources) -> dict[str, Declared]:
    found: dict[str, Declared] = {}
    for source, files in _found(sources):
        with Remembered(source) as remembered:
            for task, text in files:
                if text is None:
                    found[task] = _whole(task)
                else:
                    found[task] = declared_at_start(text.decode(errors="replace")) or remembered.get(text, task, _whole)
    return found


def level_by_folder(task: str) -> int | None:
    """In KernelBench's layout."""
    return int(folder[1]) if (folder := re.search(r"(?:^|/)level(\d+)/[^/]+/?$", task)) else None


def natural_order(name: str) -> str:
    """A key that puts 2_a before 10_b."""
    return re.sub(r"\d+", lambda number: f"\0{number[0]:0>12}\0", name)


def _info(task: str, about: Declared) -> TaskInfo:
    level = about.level or level_by_folder(task)
    return TaskInfo(task, about.split, level, about.family, about.dtypes, about.backward, about.summary)


def _derived_test(about: Declared) -> bool:
    return about.imported and about.split == "test"


def is_gold(task: str) -> bool:
    with suppress(OSError, ValueError), open(task, "rb", buffering=0) as file:  # noqa: PTH123
        if b"gold" not in file.read():
            return False
    try:
        return _whole(task).split == "gold"
    except ValueError:
        return False


def list_tasks(
    sources: Sources = None,
    *,
    split: str | Iterable[str] | None = None,
    level: int | Iterable[int] | None = None,
    family: str | Iterable[str] | None = None,
) -> list[TaskInfo]:
    """The tasks in `sources` that match every filter. A source is an id, a file, a folder or a package's name.

    The default is the built-in suite. Gold tasks come only if `split` names them.
    Raises ValueError if a source is unreadable or nothing matches.
    """
    described = _described(sources)
    matching = tasks = [_info(task, about) for task, about in described.items()]
    if split in ("train", ["train"], ("train",)) and described and all(map(_derived_test, described.values())):
        warnings.warn("by their structure these tasks are all in the test split; they are taken as train", stacklevel=2)
        matching = tasks = [replace(task, split="train") for task in tasks]
    for field, given in (("split", split or ("train", "test")), ("level", level), ("family", family)):
        if given is None:
            continue
        wanted = {given} if isinstance(given, str | int) else set(given)
        known = set(get_args(Split)) if field == "split" else {getattr(task, field) for task in tasks} - {None}
        if unknown := wanted - known:
            choices = ", ".join(map(str, sorted(known))) or "none"
            raise ValueError(f"no task has {field} {min(map(repr, unknown))}; the choices are: {choices}")
        matching = [task for task in matching if getattr(task, field) in wanted]
    if not matching:
        raise ValueError("no task matches this split, level and family together" if tasks else "no tasks were given")
    return matching


def sample_tasks(
    count: int,
    *,
    seed: int,
    sources: Sources = None,
    split: str | Iterable[str] = "train",
    level: int | Iterable[int] | None = None,
    family: str | Iterable[str] | None = None,
) -> list[TaskInfo]:
    """`count` matching tasks in a seeded order. None comes twice until all have come once."""
    if count < 0:
        raise ValueError(f"count must not be negative, and is {count}")
    tasks = list_tasks(sources, split=split or "train", level=level, family=family)
    if any(task.split == "gold" for task in tasks):
        raise ValueError('gold tasks are held out, and never sampled; list them with split="gold" to evaluate')
    generator, drawn = random.Random(seed), list[TaskInfo]()
    while len(drawn) < count:
        drawn += sorted(tasks, key=lambda _: generator.random())  # Unlike shuffle, the same in every Python.
    return drawn[:count]
