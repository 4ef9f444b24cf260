"""Find, filter and sample tasks. Files are parsed here and never run, so listing needs no PyTorch."""

import ast
import importlib.util
import os
import random
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, get_args

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.contract import Contract, Split, parse_contract
from kernel_contract.core.errors import Unscorable
from kernel_contract.tasks.formats import definitions
from kernel_contract.tasks.formats.definition_source import as_source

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


def _task_files(folder: Path) -> list[str]:
    def in_order(path: Path) -> list[str]:  # 2_a before 10_b.
        return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]

    defined = definitions.find(folder)
    files = (path for path in folder.rglob("[!_.]*.py") if path.is_file() and path.parent not in defined)
    # Candidates often carry a copy of get_inputs.
    kept = (path for path in files if b"get_inputs" in (text := path.read_bytes()) and b"ModelNew" not in text)
    return [str(path) for path in sorted([*kept, *defined], key=in_order)]


def _package_folders(name: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(name) if all(map(str.isidentifier, name.split("."))) else None
    except (ImportError, ValueError):
        return []
    return list(map(Path, spec.submodule_search_locations or ())) if spec else []


def expand(sources: Sources) -> Iterator[str]:
    """Task ids. One that names nothing is passed on, so that whoever reads it reports the cause."""
    if sources is None:
        yield from built_in()
        return
    for given in [sources] if isinstance(sources, str | os.PathLike) else sources:
        source, folders = os.fspath(given), []
        if not locate(source).is_file():
            folders = [Path(source)] if source and Path(source).is_dir() else _package_folders(source)
        files = [file for folder in folders for file in _task_files(folder)]
        if folders and not files:
            raise ValueError(
                f"{source} holds no task: none of its .py files defines get_inputs, and it has no definition"
            )
        yield from files or [source]


def _contracts(tree: ast.Module) -> list[ast.expr]:
    return [
        node.value
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        if "contract" in map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target])
    ]


def without_split(source: str) -> str:
    """For a prompt: a policy could act otherwise where it is evaluated."""
    for value in reversed(_contracts(ast.parse(source))):
        for node in ast.walk(value):
            pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
            spans = [(key, item) for key, item in pairs if isinstance(key, ast.Constant) and key.value == "split"]
            for first, last in [(node, node)] if isinstance(node, ast.keyword) and node.arg == "split" else spans:
                source = _without_entry(source, first, last)
    return re.sub(r"""(?m)^contract\[["']split["']\] *=.*\n?""", "", source)


def _without_entry(source: str, first: Any, last: Any) -> str:
    lines = source.encode().splitlines(keepends=True)  # Offsets count bytes.
    before = b"".join(lines[: first.lineno - 1]) + lines[first.lineno - 1][: first.col_offset]
    after = lines[last.end_lineno - 1][last.end_col_offset :] + b"".join(lines[last.end_lineno :])
    return (before + re.sub(rb"^[ \t]*,?[ \t]*(#.*)?\s*", b"", after)).decode()


def declared_contract(tree: ast.Module) -> Contract:
    entries: list[tuple[object, ast.expr]] = []
    match _contracts(tree)[-1:]:
        case [ast.Dict(keys=keys, values=items)]:
            entries = [
                (key.value, item) for key, item in zip(keys, items, strict=True) if isinstance(key, ast.Constant)
            ]
        case [ast.Call(func=ast.Name(id="dict"), keywords=keywords)]:
            entries = [(each.arg, each.value) for each in keywords if each.arg]
    declared = {}
    for name, value in entries:
        try:
            declared[name] = ast.literal_eval(value)
        except ValueError:
            if name in ("split", "level", "family"):
                raise Unscorable(f"the problem's contract is invalid: {name} must be a literal") from None
    return parse_contract(declared)


def _describe(task: str) -> TaskInfo:
    try:
        tree = ast.parse(read_task(task)[1])
        contract = declared_contract(tree)
    except (Unscorable, SyntaxError, ValueError) as error:
        raise ValueError(f"{task}: {error}") from None
    folder = re.fullmatch(r"level(\d+)", Path(task).parent.name)  # KernelBench's layout.
    return TaskInfo(
        id=task,
        split=contract.split,
        level=contract.level or (int(folder[1]) if folder else None),
        family=contract.family,
        dtypes=contract.dtypes,
        backward=contract.backward,
        summary=(ast.get_docstring(tree) or "").partition("\n")[0],
    )


def is_gold(task: str) -> bool:
    try:
        return _describe(task).split == "gold"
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
    tasks = [_describe(task) for task in dict.fromkeys(expand(sources))]
    matching = tasks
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
