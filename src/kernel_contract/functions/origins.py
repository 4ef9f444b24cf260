"""Where a function or a class was written, and which names it takes from around it."""

import ast
import inspect
import linecache
import sys
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any
from unittest import TestCase

import torch

Written = FunctionType | type
Node = ast.FunctionDef | ast.Lambda | ast.ClassDef
# Wrappers that keep no `__wrapped__`, by the module of their class.
_INNER = {"triton": "fn", "torch._library": "_init_fn"}


class Unsendable(Exception):
    pass


def written(value: object) -> Written | None:
    """The function or class that it is, or that decorators made it from."""
    while not isinstance(value, type | MethodType):
        home = type(value).__module__
        name = next((name for prefix, name in _INNER.items() if home.startswith(prefix)), "__wrapped__")
        inner = inspect.getattr_static(value, name, None)
        if not (_runs(value) and _runs(inner)):
            break
        if getattr(inner, "__module__", None) == "torch._library.triton":  # A triton_op wraps it once more.
            inner = inspect.getclosurevars(inner).nonlocals["fn"]
        value = inner
    if isinstance(value, staticmethod | classmethod):
        return written(value.__func__)
    return value if isinstance(value, Written) else None


def _runs(value: object) -> bool:
    return callable(value) or type(value).__module__ == "triton.runtime.autotuner"


def is_test(value: object) -> bool:
    """A class of tests, or the `self` of one."""
    kind = value if isinstance(value, type) else type(value)
    return issubclass(kind, TestCase) or (kind.__name__.startswith("Test") and not issubclass(kind, torch.nn.Module))


def functions_of(found: Written) -> list[FunctionType]:
    if not isinstance(found, type):
        return [found]
    members = (member.fget if isinstance(member, property) else member for member in vars(found).values())
    return [function for function in map(written, members) if isinstance(function, FunctionType)]


def surroundings(found: Written) -> dict[str, Any]:
    """The globals and the enclosing functions' variables that it can see."""
    own = [each for each in functions_of(found) if each is found or each.__qualname__.startswith(found.__qualname__)]
    scope = dict(vars(sys.modules[found.__module__])) if found.__module__ in sys.modules else {}
    for function in own:
        scope |= function.__globals__
    for function in own:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It is not set yet.
                scope[name] = cell.cell_contents
    return scope


def names_used(code: CodeType) -> set[str]:
    """Variables and attributes alike."""
    inner = (names_used(each) for each in code.co_consts if isinstance(each, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)


def node_of(found: Written) -> Node:
    """A notebook's cells are in `linecache`, as files are."""
    for function in functions_of(found):
        code = function.__code__
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        if nodes := [node for node in ast.walk(tree) if isinstance(node, Node) and _is_it(node, found, code)]:
            return nodes[-1]  # The innermost.
    if isinstance(found, type) and (node := _without_methods(found)):
        return node
    raise Unsendable(f"the source of {found.__qualname__} is in no file and no notebook cell")


def _without_methods(found: type) -> ast.ClassDef | None:
    """No code object says where such a class is. In a notebook, the latest of its name counts."""
    with suppress(OSError, TypeError):
        lines, start = inspect.findsource(found)
        classes = (node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.ClassDef))
        if node := next((node for node in classes if node.name == found.__name__ and node.lineno > start), None):
            return node
    cells = [name for name, entry in linecache.cache.items() if len(entry) > 1 and entry[1] is None]
    for name in reversed(cells) if found.__module__ == "__main__" else ():
        with suppress(SyntaxError):
            for each in ast.walk(ast.parse("".join(linecache.getlines(name)))):
                if isinstance(each, ast.ClassDef) and each.name == found.__name__:
                    return each
    return None


def _is_it(node: Node, found: Written, code: CodeType) -> bool:
    if isinstance(node, ast.ClassDef):
        inside = node.lineno <= code.co_firstlineno <= (node.end_lineno or 0)
        return isinstance(found, type) and node.name == found.__name__ and inside
    if isinstance(found, type):
        return False
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return node.name == code.co_name and first == code.co_firstlineno
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    # Several may share a line.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = [((line, column), (last, stop)) for line, last, column, stop in code.co_positions() if column or stop]
    return all(start <= first and last <= end for first, last in spans)  # type: ignore[operator]
