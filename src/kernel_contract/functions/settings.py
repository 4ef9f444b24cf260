"""What a user has set since their code was imported. Importing it again would lose that, and check another kernel."""

import ast
import builtins
import dis
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from kernel_contract.functions.origins import Written, functions_of, written
from kernel_contract.functions.packages import Packages, importable

_READS_VARIABLE = re.compile(r"""(?:environ\[|environ\.get\(|getenv\()\s*["'](\w+)|["'](\w+)["'][ not]+in \S*environ""")
_OF_THE_PROCESS = re.compile(r"(CUDA|TRITON|TORCH|PYTORCH|PYTHON|LD_|KCONTRACT|XDG_).*|HOME|PATH|TMPDIR")


def variables(texts: Iterable[str]) -> dict[str, str | None]:
    """The environment's, which this code names."""
    reading = [text for text in texts if re.search(r"\benviron\b|getenv", text)]
    names = {"".join(found) for text in reading for found in _READS_VARIABLE.findall(text)}
    names |= os.environ.keys() & {name for text in reading for name in re.findall(r"""["'](\w+)["']""", text)}
    return {name: os.environ.get(name) for name in sorted(names) if not _OF_THE_PROCESS.fullmatch(name)}


def is_plain(value: Any) -> bool:
    """A table of functions is, too."""
    if type(value) in (tuple, list, set, frozenset, dict):
        items = value.items() if type(value) is dict else value
        return all(is_plain(item) or ((found := written(item)) and _is_named(found, item)) for item in items)
    return value is None or isinstance(value, int | float | str | torch.dtype | Enum)


def of_definition(found: Written, node: ast.AST) -> Iterator[tuple[str, object]]:
    """The attributes of a function or a class that its source may not give it."""
    body = node.body if isinstance(node, ast.ClassDef) else []
    methods = {each.name for each in body if isinstance(each, ast.FunctionDef) and not each.decorator_list}
    bound = {getattr(part, "id", None) or getattr(part, "name", None) for each in body for part in ast.walk(each)}
    for name, value in vars(found).items() if not (isinstance(found, type) and issubclass(found, Enum)) else ():
        replaced = name in methods and not getattr(value, "__qualname__", "").startswith(found.__qualname__)
        added = name not in bound and (isinstance(value, FunctionType) or not hasattr(value, "__get__"))
        if replaced or (not name.startswith("_") and (added or is_plain(value))):
            yield name, value


def of_packages(packages: Packages) -> Iterator[tuple[ModuleType, str, object]]:
    """Attributes, by their path in a module of the user's: plain values, and functions that stand in for others.

    What a package works out for itself is left to it. That may be a path, a fact about the GPU, or a mark that a cache
    is filled.
    """
    if not (modules := packages.own_modules):
        return
    functions = (function for found in packages.followed for function in functions_of(found))
    left = {name for function in functions if "init__" not in function.__name__ for name in _stored(function.__code__)}
    left = left.union(*(_worked_out(text) for name, text in packages.own_files.items() if name.endswith(".py")))
    for module in modules:
        holders: dict[str, Any] = {"": module}
        for name in sorted(packages.used & vars(module).keys()):
            value = vars(module)[name]
            kind = value if isinstance(value, type) else type(value)
            if packages.is_own(kind.__module__) or kind in (SimpleNamespace, Namespace):
                holders[f"{name}."] = value
        for path, holder in holders.items():
            for name in sorted(packages.used & getattr(holder, "__dict__", {}).keys()):
                value = vars(holder)[name]
                if found := written(value):
                    is_set = not importable(found.__module__) or (found.__name__ != name and _is_named(found, value))
                else:
                    is_set = is_plain(value) and not (isinstance(value, str) and value.startswith("/"))
                    is_set &= name not in left and not isinstance(holder, Enum | type(Enum))
                if is_set and not name.startswith("__"):
                    yield module, path + name, value


def _is_named(found: Written, value: object) -> bool:
    return getattr(found, "__globals__", {}).get(found.__name__) is value


def _stored(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_GLOBAL", "STORE_ATTR")}
    return own.union(*(_stored(each) for each in code.co_consts if isinstance(each, CodeType)))


@lru_cache(maxsize=1024)
def _worked_out(text: bytes) -> frozenset[str]:
    """The globals and attributes that a module binds to a call's result, or under a condition."""
    found: set[str] = set()

    def visit(node: ast.AST, *, local: bool, conditional: bool) -> None:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            calls = [part.func for part in ast.walk(node) if isinstance(part, ast.Call)]
            if conditional or not all(isinstance(call, ast.Name) and hasattr(builtins, call.id) for call in calls):
                targets = (part for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), ast.Store))
                found.update(getattr(part, "attr", "") or getattr(part, "id", "") * (not local) for part in targets)
        local |= isinstance(node, ast.FunctionDef)
        for child in ast.iter_child_nodes(node):
            visit(child, local=local, conditional=conditional or isinstance(node, ast.If | ast.Try))

    with suppress(SyntaxError, ValueError):
        visit(ast.parse(text), local=False, conditional=False)
    return frozenset(found)
