"""A KernelBench-style problem file, and the same file with other module-level sizes."""

import ast
import inspect
import symtable
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import ModuleType
from typing import Any

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.contract import parse_contract
from kernel_contract.core.errors import Unscorable, describe
from kernel_contract.core.probe import Shape

_REQUIRED = ("Model", "get_inputs", "get_init_inputs")


def _integer(node: ast.expr) -> int | None:
    """The value of an expression made of integer literals, such as `2048 * 2`."""
    if not all(isinstance(part, ast.Constant | ast.BinOp | ast.operator) for part in ast.walk(node)):
        return None
    value = eval(compile(ast.Expression(node), "<size>", "eval"), {})
    return value if type(value) is int and value > 0 else None


def _literals(name: str, target: ast.expr | None, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(value, ast.Tuple | ast.List):
        parts = (
            target.elts if isinstance(target, ast.Tuple | ast.List) and len(target.elts) == len(value.elts) else None
        )
        for index, item in enumerate(value.elts):
            part = parts[index] if parts else None
            yield from _literals(ast.unparse(part) if part else f"{name}[{index}]", part, item)
    elif _integer(value):
        yield name, value


def _sites(tree: ast.Module) -> dict[str, ast.expr]:
    """The integer literals that module-level assignments give a name. A later assignment wins."""
    found: dict[str, ast.expr] = {}
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found.update(_literals("=".join(map(ast.unparse, targets)), targets[0], node.value))
    return found


class _Resize(ast.NodeTransformer):
    def __init__(self, values: dict[ast.expr, int]) -> None:
        self._values = values

    def visit(self, node: Any) -> Any:
        if node in self._values:
            return ast.copy_location(ast.Constant(self._values[node]), node)
        return self.generic_visit(node)


def _globals_read(table: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return names.union(*map(_globals_read, table.get_children()))


class Problem:
    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source
        self.digest = digest_of(source)
        self.module = lru_cache(maxsize=32)(self._execute)
        try:
            own = self.module(())
            self.literals = {name: _integer(node) or 0 for name, node in _sites(ast.parse(source)).items()}
        except (Exception, SystemExit) as error:
            raise Unscorable(f"the problem does not load: {describe(error)}") from None
        if missing := [name for name in _REQUIRED if not hasattr(own, name)]:
            raise Unscorable(f"the problem does not define {' or '.join(missing)}")
        self.contract = parse_contract(getattr(own, "contract", {}))
        if unknown := sorted({*self.contract.fixed, *self.contract.reduced} - self.literals.keys()):
            raise Unscorable(f"the problem's contract names {unknown}, which are not module-level integers")
        self.bounds = self._bounds_by_position(own)
        scopes = symtable.symtable(source, "<problem>", "exec").get_children()
        read = set().union(*(_globals_read(scope) for scope in scopes if scope.get_type() == "class"))
        self._read_by_model = [name for name in read if isinstance(vars(own).get(name), int | float | tuple | list)]

    def _bounds_by_position(self, own: ModuleType) -> dict[int, tuple[float | None, float | None]]:
        if not self.contract.domain:
            return {}
        names = list(inspect.signature(own.Model.forward).parameters)[1:]
        if unknown := sorted(self.contract.domain.keys() - {*names, *self.literals}):
            raise Unscorable(f"the problem's contract bounds {unknown}, which are not arguments of forward, or sizes")
        return {names.index(name): bounds for name, bounds in self.contract.domain.items() if name in names}

    def _execute(self, shape: Shape) -> ModuleType:
        tree = ast.parse(self.source, self.name)
        sites = _sites(tree)
        tree = _Resize({sites[name]: value for name, value in shape}).visit(tree)
        sys.modules["problem"] = module = ModuleType("problem")
        exec(compile(tree, self.name, "exec"), vars(module))
        return module

    def allows(self, shape: Shape) -> bool:
        bounded = ((size, *self.contract.domain.get(name, (None, None))) for name, size in shape)
        return all((low or 0) <= size <= (high or size) for size, low, high in bounded)

    def hidden_from_candidate(self, shape: Shape) -> bool:
        """True if this shape changes a global that the model reads: a candidate would never learn the new value."""
        own, changed = self.module(()), self.module(shape)
        return any(getattr(own, name) != getattr(changed, name) for name in self._read_by_model)

    def arguments(self, shape: Shape) -> tuple[list[Any], dict[str, Any]]:
        given = list(self.module(shape).get_init_inputs() or ())
        if len(given) == 2 and isinstance(given[0], list) and isinstance(given[1], dict):  # KernelBook's layout.
            return given[0], given[1]
        return given, {}

    def build(self, shape: Shape) -> Any:
        args, kwargs = self.arguments(shape)
        return self.module(shape).Model(*args, **kwargs)
