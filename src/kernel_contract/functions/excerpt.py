"""Write out a callable for another process: a module whose `_make()` gives it, and the files that this needs.

What a runner can import goes by name. What is in a script, a test or a notebook goes as source, since Triton compiles
from that. Other values are pickled, by the user's process and for processes that trust it.
"""

import ast
import builtins
import io
import pickle
import symtable
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain, count
from types import FunctionType, MethodType, ModuleType
from typing import Any
from unittest import TestCase

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload, OpOverloadPacket

from kernel_contract.core.errors import describe
from kernel_contract.functions import settings
from kernel_contract.functions.origins import Node, Unsendable, Written, is_test, node_of, surroundings, written
from kernel_contract.functions.packages import Packages, importable, imports
from kernel_contract.tasks.examples import EXCERPT
from kernel_contract.tasks.problem import globals_read

_HEAD = """\
from __future__ import annotations

import importlib as _importlib
import os as _os
import pickle as _pickle
import types as _types
from collections import namedtuple as _namedtuple


class _Unpickler(_pickle.Unpickler):
    def persistent_load(self, expression):
        return eval(expression, globals())


def _load(number):
    with open(f"{__file__.removesuffix('.py')}.{number}.pickle", "rb") as file:
        return _Unpickler(file).load()


def _set_variables():
    for name, value in _VARIABLES.items():
        _os.environ.pop(name, None) if value is None else _os.environ.update({name: value})
"""
_OF_TESTS = {*dir(TestCase)}
_ABSENT = object()


@dataclass(frozen=True)
class Shipment:
    files: dict[str, bytes]
    code: dict[str, str]  # The text that the callable reaches.


def ship(value: Callable[..., Any], *, with_kernels: bool) -> Shipment:
    """Raises Unsendable."""
    packages = Packages(with_kernels=with_kernels)
    excerpt = _Excerpt(packages)
    made = excerpt.expression(value, "it")
    excerpt.finish()
    variables = settings.variables([*excerpt.statements, *packages.code.values()])
    start, end = (
        f"_VARIABLES = {variables}\n_set_variables()",
        f"def _make():\n    _set_variables()\n    return {made}\n",
    )
    source = "\n\n".join([_HEAD, start, *excerpt.statements, end])
    pickles = {f"{EXCERPT}.{number}.pickle": data for number, data in enumerate(excerpt.pickles)}
    files = packages.files | pickles | {f"{EXCERPT}.py": source.encode()}
    return Shipment(files, {f"{EXCERPT}.py": source} | packages.code)


class _Excerpt:
    def __init__(self, packages: Packages) -> None:
        self.statements: list[str] = []  # Each after those that it needs to be run.
        self.pickles: list[bytes] = []
        self._packages = packages
        self._bound: dict[str, object] = {}
        self._defined: dict[int, str] = {}  # By the identity of the value.
        self._unfinished: set[str] = set()
        self._tests: dict[str, object] = {}

    def expression(self, value: object, about: str) -> str:
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if named := self._by_name(value):
            return named
        by_name, unfinished = self._by_name, self._unfinished

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: object) -> str | None:
                # A registry holds the function whose decorator needs it, and will be given that again.
                return "None" if (name := by_name(part)) in unfinished else name

        try:
            Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise Unsendable(f"{about} cannot be pickled: {describe(error, 200)}") from None
        self.pickles.append(file.getvalue())
        return f"_load({len(self.pickles) - 1})"

    def finish(self) -> None:
        """Add what the code reaches through attributes alone. Each such thing may reach others."""
        done: set[str] = set()
        while pending := {target: value for target, value in self._attributes() if target not in done}:
            done |= pending.keys()
            for target, value in pending.items():
                self.statements.append(f"{target} = {self.expression(value, f'{target}, which it uses,')}")

    def _attributes(self) -> Iterator[tuple[str, object]]:
        used = set(self._packages.used)
        for name, test in list(self._tests.items()):
            yield from ((f"{name}.{each}", getattr(test, each)) for each in sorted(used & {*dir(test)} - _OF_TESTS))
        for name, operator in list(OPDEFS.items()):
            if {"ops", *name.split("::")} <= used:
                yield "_" + name.replace("::", "_"), operator
        for module, path, value in list(settings.of_packages(self._packages)):
            yield f"{self._by_name(module)}.{path}", value

    def _by_name(self, value: object) -> str | None:
        """For a module, a function, a class, an operator or a test."""
        if id(value) in self._defined:
            return self._defined[id(value)]
        if isinstance(value, ModuleType):
            if not importable(value.__name__):
                raise Unsendable(f"it uses the module {value.__name__}, which is a script or a test")
            self._packages.need(value.__name__)
            return f"_importlib.import_module({value.__name__!r})"
        if isinstance(value, OpOverload | OpOverloadPacket):
            if operator := OPDEFS.get("::".join(str(value).split(".")[:2])):
                self.statements.append(self.expression(operator, str(value)))
            return f"{self._by_name(torch)}.ops.{value}"
        if isinstance(value, MethodType) and self._is_test(value.__self__):
            return f"_types.MethodType({self._by_name(value.__func__)}, {self._by_name(value.__self__)})"
        if self._is_test(value):  # Only the attributes that are used go: the rest is the test runner's.
            self._tests[name := self._new_name("_test", value)] = value
            self.statements.append(f"{name} = _types.SimpleNamespace()")
            return name
        if not (found := written(value)):
            return None
        self._packages.follow(value)
        home, (first, *path) = found.__module__, found.__qualname__.split(".")
        if importable(home):
            module = sys.modules[home]
            names = [found.__qualname__, *(name for name, other in vars(module).items() if other is value)]
            if known := next((name for name in names if _attribute(module, name.split(".")) is value), None):
                return f"{self._by_name(module)}.{known}"
            if home.partition(".")[0] in ("builtins", "torch", "triton", "numpy"):
                return None  # Pickle has its own ways with these.
        owner = surroundings(found).get(first) if path and "<locals>" not in path else None
        if owner is not None and _attribute(owner, path) is value and not self._is_test(owner):
            return ".".join([self.expression(owner, first), *path])
        return self._define(value, found)

    @staticmethod
    def _is_test(value: object) -> bool:
        return is_test(value) and not importable(value.__module__)

    def _new_name(self, wanted: str, value: object, *, defined: bool = True) -> str:
        """Two closures of one factory, or two test files, may each have a thing of one name."""
        name = next(name for name in chain([wanted], (f"{wanted}_{n}" for n in count(2))) if name not in self._bound)
        self._bound[name] = value
        if defined:
            self._defined[id(value)] = name
        return name

    def _bind(self, name: str, value: object) -> str:
        """Gives the name that it has here."""
        if (named := self._by_name(value)) and (named == name or named in self._unfinished):
            return named
        if self._bound.get(name, _ABSENT) is not value:
            name = self._new_name(name, value, defined=False)
            self.statements.append(f"{name} = {self.expression(value, f'{name}, which it uses,')}")
        return name

    def _define(self, value: object, found: Written) -> str:
        name = self._new_name(found.__name__.replace("<lambda>", "_lambda"), value)
        if isinstance(found, type) and found.__bases__ == (tuple,) and not found.__annotations__:
            fields: Any = found  # From collections.namedtuple, which writes no source.
            defaults = self.expression([*fields._field_defaults.values()], name)
            self.statements.append(f"{name} = _namedtuple({name!r}, {fields._fields}, defaults={defaults})")
            return name
        node, scope = node_of(found), surroundings(found)
        rebound = found.__qualname__ == found.__name__ and scope.get(found.__name__, value) is not value
        if value is not found and (rebound or not getattr(node, "decorator_list", None)):
            raise Unsendable(f"{found.__name__} is wrapped outside its definition; use the wrapper as a decorator")
        self._unfinished.add(name)
        settled: set[str] = set()
        if isinstance(found, FunctionType) and not isinstance(node, ast.ClassDef):
            settled = self._settle_defaults(node.args, found)
        if isinstance(node, ast.FunctionDef) and value is found:  # Whatever they did is in the values that are sent.
            node.decorator_list = []
        if isinstance(found, FunctionType) and isinstance(node, ast.FunctionDef):  # What enclosed it is now global.
            node.body = [ast.Global(each.names) if isinstance(each, ast.Nonlocal) else each for each in node.body]
        for module in imports(node):
            self._packages.need(module)
        # A bare function needs nothing until it is called, so what it uses may refer back to it.
        early = isinstance(node, ast.ClassDef) or value is not found
        needed = sorted(_names_needed(node, scope, settled))
        names = {other: self._bind(other, scope[other]) for other in needed * early}
        place = len(self.statements)
        self.statements.append("")
        self._unfinished.remove(name)
        names = names or {other: self._bind(other, scope[other]) for other in needed}
        self.statements[place] = _renamed(node, name, names)
        for attribute, part in settings.of_definition(found, node) if value is found else ():
            self.statements.append(f"{name}.{attribute} = {self.expression(part, f'{name}.{attribute}')}")
        if backward := getattr(value, "_backward_fn", None):  # Of a custom_op.
            made = [self.expression(each, name) for each in (backward, getattr(value, "_setup_context_fn", None))]
            self.statements.append(f"{name}.register_autograd({made[0]}, setup_context={made[1]})")
        return name

    def _settle_defaults(self, arguments: ast.arguments, function: FunctionType) -> set[str]:
        """As they were worked out when it was defined. Gives the new names that stand for them."""
        names = set()

        def settled(value: object) -> ast.expr:
            if value is None or type(value) in (bool, int, float, str):  # Triton reads these from the source.
                return ast.Constant(value)  # type: ignore[arg-type]
            names.add(name := self._bind("_default", value))
            return ast.Name(name)

        named = function.__kwdefaults__ or {}
        arguments.defaults = list(map(settled, function.__defaults__ or ()))
        arguments.kw_defaults = [settled(named[one.arg]) if one.arg in named else None for one in arguments.kwonlyargs]
        return names


def _attribute(owner: object, path: list[str]) -> object:
    return reduce(lambda found, name: getattr(found, name, None), path, owner)


def _names_needed(node: Node, scope: dict[str, Any], settled: set[str]) -> set[str]:
    """Those of the scope."""
    about = getattr(node, "name", "a lambda")
    try:
        top = symtable.symtable(f"from __future__ import annotations\n{ast.unparse(node)}", about, "exec")
    except SyntaxError as error:
        raise Unsendable(f"{about} cannot stand on its own: {error.msg}") from None
    read = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_referenced()}
    needed = read.union(*map(globals_read, top.get_children())) - settled
    noted = (getattr(each, "annotation", None) or getattr(each, "returns", None) for each in ast.walk(node))
    typed = {part.id for each in noted if each for part in ast.walk(each) if isinstance(part, ast.Name)}
    if missing := needed - scope.keys() - vars(builtins).keys() - {about}:
        raise Unsendable(f"{about} uses {min(missing)}, which it does not keep; make that a global")
    return (needed | typed) & scope.keys() - {"__name__", "__file__"}


def _renamed(node: Node, name: str, names: dict[str, str]) -> str:
    """Its source under `name`, with the names that the things around it have here."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            part.id = names.get(part.id, part.id)
        elif isinstance(part, ast.Global):
            part.names = [names.get(each, each) for each in part.names]
        elif isinstance(part, ast.arg) and names.get(part.arg, part.arg) != part.arg:
            raise Unsendable(f"two different things that it uses are both called {part.arg}")
    if isinstance(node, ast.Lambda):
        return f"{name} = {ast.unparse(node)}"
    node.name = name
    return ast.unparse(node)
