"""A KernelBench-style problem file, and the same file with other sizes."""

import ast
import inspect
import symtable
import sys
from functools import lru_cache
from types import ModuleType
from typing import Any

from torch.utils._pytree import keystr, tree_flatten_with_path

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.contract import parse_contract
from kernel_contract.core.errors import Unscorable, describe
from kernel_contract.core.probe import Shape
from kernel_contract.tasks.literals import literal_values, resized

_REQUIRED = ("Model", "get_inputs", "get_init_inputs")


def globals_read(table: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return names.union(*map(globals_read, table.get_children()))


class Problem:
    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source
        self.digest = digest_of(source)
        self.module = lru_cache(maxsize=32)(self._execute)
        try:
            own = self.module(())
            self.literals = literal_values(ast.parse(source))
        except (Exception, SystemExit) as error:
            raise Unscorable(f"the problem does not load: {describe(error)}") from None
        if missing := [name for name in _REQUIRED if not hasattr(own, name)]:
            raise Unscorable(f"the problem does not define {' or '.join(missing)}")
        self.contract = parse_contract(getattr(own, "contract", {}))
        contract = self.contract
        named = {*contract.fixed, *contract.reduced, *contract.multiple_of}.union(*contract.shapes)
        if unknown := sorted(named - self.literals.keys()):
            raise Unscorable(f"the problem's contract names {unknown}, which are not module-level integers")
        for sizes in ({}, *contract.shapes):
            for name, size in (self.literals | sizes).items():
                if size % (step := contract.multiple_of.get(name, 1)):
                    raise Unscorable(f"the problem's contract is invalid: {name} is {size}, no multiple of {step}")
        self.bounds = self._bounds_by_position(own)
        scopes = symtable.symtable(source, "<problem>", "exec").get_children()
        read = set().union(*(globals_read(scope) for scope in scopes if scope.get_type() == "class"))
        self._read_by_model = [name for name in read if isinstance(vars(own).get(name), int | float | tuple | list)]

    def _bounds_by_position(self, own: ModuleType) -> dict[int, tuple[float | None, float | None]]:
        if not self.contract.domain:
            return {}
        names = list(inspect.signature(own.Model.forward).parameters)[1:]
        constructor = inspect.signature(own.Model.__init__).parameters
        if unknown := sorted(self.contract.domain.keys() - {*names, *constructor, *self.literals}):
            raise Unscorable(
                f"the problem's contract bounds {unknown}, which are not arguments of forward or the constructor, "
                "or sizes"
            )
        return {names.index(name): bounds for name, bounds in self.contract.domain.items() if name in names}

    def _execute(self, shape: Shape) -> ModuleType:
        tree = resized(ast.parse(self.source, self.name), shape)
        sys.modules["problem"] = module = ModuleType("problem")
        exec(compile(tree, self.name, "exec"), vars(module))
        return module

    def input_names(self, inputs: list[Any]) -> list[str]:
        """For each leaf of the arguments of `forward`, what its signature calls it."""
        parameters = list(inspect.signature(self.module(()).Model.forward).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        names += [f"argument {position}" for position in range(len(names), len(inputs))]
        named = zip(names, inputs, strict=False)
        return [name + keystr(path) for name, value in named for path, _ in tree_flatten_with_path(value)[0]]

    def allows(self, shape: Shape) -> bool:
        bounded = ((size, *self.contract.domain.get(name, (None, None))) for name, size in shape)
        divisible = not any(size % self.contract.multiple_of.get(name, 1) for name, size in shape)
        return divisible and all((low or 0) <= size <= (high or size) for size, low, high in bounded)

    def function_source(self, name: str) -> str | None:
        found = [
            node for node in ast.parse(self.source).body if isinstance(node, ast.FunctionDef) and node.name == name
        ]
        return ast.unparse(found[-1]) if found else None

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
