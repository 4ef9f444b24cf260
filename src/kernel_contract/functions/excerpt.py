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
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any

from kernel_contract.core.errors import describe
from kernel_contract.functions.origins import Unsendable, Written, node_of, surroundings, written
from kernel_contract.functions.packages import Packages, importable, imports
from kernel_contract.tasks.examples import EXCERPT
from kernel_contract.tasks.problem import globals_read

_HEAD = """\
from __future__ import annotations

import importlib as _importlib
import pickle as _pickle


class _Unpickler(_pickle.Unpickler):
    def persistent_load(self, expression):
        return eval(expression, globals())


def _load(number):
    with open(f"{__file__.removesuffix('.py')}.{number}.pickle", "rb") as file:
        return _Unpickler(file).load()
"""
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
    source = "\n\n".join([_HEAD, *excerpt.statements, f"def _make():\n    return {made}\n"])
    pickles = {f"{EXCERPT}.{number}.pickle": data for number, data in enumerate(excerpt.pickles)}
    files = packages.files | pickles | {f"{EXCERPT}.py": source.encode()}
    return Shipment(files, {f"{EXCERPT}.py": source} | packages.code)


class _Excerpt:
    def __init__(self, packages: Packages) -> None:
        self.statements: list[str] = []  # Each after those that it needs to be run.
        self.pickles: list[bytes] = []
        self._packages = packages
        self._bound: dict[str, object] = {}
        self._lambdas: dict[object, str] = {}

    def expression(self, value: object, about: str) -> str:
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if named := self._by_name(value):
            return named
        by_name = self._by_name

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: object) -> str | None:
                return by_name(part)

        try:
            Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise Unsendable(f"{about} cannot be pickled: {describe(error, 200)}") from None
        self.pickles.append(file.getvalue())
        return f"_load({len(self.pickles) - 1})"

    def _by_name(self, value: object) -> str | None:
        """For a module, a function or a class."""
        if isinstance(value, ModuleType):
            if not importable(value.__name__):
                raise Unsendable(f"it uses the module {value.__name__}, which is a script or a test")
            self._packages.need(value.__name__)
            return f"_importlib.import_module({value.__name__!r})"
        if not (found := written(value)):
            return None
        self._packages.follow(value)
        home, (first, *path) = found.__module__, found.__qualname__.split(".")
        if importable(home):
            module = sys.modules[home]
            names = [found.__qualname__, *(name for name, other in vars(module).items() if other is value)]
            if name := next((name for name in names if _attribute(module, name.split(".")) is value), None):
                return f"{self._by_name(module)}.{name}"
            if home.partition(".")[0] in ("builtins", "torch", "triton", "numpy"):
                return None  # Pickle has its own ways with these.
        if path and "<locals>" not in path and _attribute(owner := surroundings(found).get(first), path) is value:
            return ".".join([self.expression(owner, first), *path])
        return self._define(value, found)

    def _claim(self, name: str, value: object) -> bool:
        """False if it is bound already."""
        if (other := self._bound.get(name, _ABSENT)) is _ABSENT:
            self._bound[name] = value
        elif other is not value and not (type(value) in (bool, int, float, str) and repr(other) == repr(value)):
            raise Unsendable(f"two different things that it uses are both called {name}")
        return other is _ABSENT

    def _bind(self, name: str, value: object) -> None:
        defined_as_that = (found := written(value)) and found.__name__ == name and self._by_name(value) == name
        if not defined_as_that and self._claim(name, value):
            self.statements.append(f"{name} = {self.expression(value, f'{name}, which it uses,')}")

    def _define(self, value: object, found: Written) -> str:
        node, scope = node_of(found), surroundings(found)
        name = (
            self._lambdas.setdefault(found, f"_lambda_{len(self._lambdas)}")
            if isinstance(node, ast.Lambda)
            else node.name
        )
        rebound = "<locals>" not in found.__qualname__ and scope.get(name, value) is not value
        if value is not found and (rebound or not getattr(node, "decorator_list", None)):
            raise Unsendable(f"{found.__name__} is wrapped outside its definition; use the wrapper as a decorator")
        if not self._claim(name, value):
            return name
        defaults: set[str] = set()
        if isinstance(found, FunctionType) and not isinstance(node, ast.ClassDef):
            defaults = self._settle_defaults(node.args, found)
        text = f"{name} = {ast.unparse(node)}" if isinstance(node, ast.Lambda) else ast.unparse(node)
        try:
            top = symtable.symtable(f"from __future__ import annotations\n{text}", name, "exec")
        except SyntaxError as error:
            raise Unsendable(f"{found.__name__} cannot stand on its own: {error.msg}") from None
        needed = globals_read(top) - {name, "annotations"} - defaults
        noted = (getattr(each, "annotation", None) or getattr(each, "returns", None) for each in ast.walk(node))
        typed = {part.id for each in noted if each for part in ast.walk(each) if isinstance(part, ast.Name)}
        if missing := needed - scope.keys() - vars(builtins).keys():
            raise Unsendable(f"{found.__name__} uses {min(missing)}, which it does not keep; make that a global")
        for module in imports(node):
            self._packages.need(module)
        for other in sorted((needed | typed) & scope.keys() - {name, "__name__", "__file__"}):
            self._bind(other, scope[other])
        self.statements.append(text)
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
            names.add(name := f"_default_{len(self._bound)}")
            self._bind(name, value)
            return ast.Name(name)

        named = function.__kwdefaults__ or {}
        arguments.defaults = list(map(settled, function.__defaults__ or ()))
        arguments.kw_defaults = [settled(named[one.arg]) if one.arg in named else None for one in arguments.kwonlyargs]
        return names


def _attribute(owner: object, path: list[str]) -> object:
    return reduce(lambda found, name: getattr(found, name, None), path, owner)
