"""The integers in a candidate's source at which its behaviour may change. They only guide the search for faults."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernel_contract.core.candidate import parse
from kernel_contract.core.errors import Refused

_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}
_NUMBER = r"(?<![\w.])(\d{1,12})(?![\w.])"
_SMALLEST = 8
_MAX_SOURCE = 200_000


@dataclass(frozen=True)
class Landmarks:
    moduli: tuple[int, ...] = ()  # Something is tested for being a multiple of these,
    limits: tuple[int, ...] = ()  # or compared with these,
    caps: tuple[int, ...] = ()  # or held to these by min or max.
    blocks: tuple[int, ...] = ()  # Every power of two.
    one: bool = False  # Something is tested for being 1, or squeezed if it is.
    equal: bool = False  # A branch depends on whether two things are equal.


class _Fold(ast.NodeTransformer):
    """Put the values of constant names and expressions in their place."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        if isinstance(node.value, ast.Constant) and type(node.value.value) is int:
            self.names.update({ast.unparse(target).removeprefix("self."): node.value.value for target in node.targets})
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(self.names[node.id]) if node.id in self.names and type(node.ctx) is ast.Load else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        known = node.attr in self.names and type(node.ctx) is ast.Load
        return ast.Constant(self.names[node.attr]) if known else self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        match node:
            case ast.BinOp(ast.Constant(int(left)), op, ast.Constant(int(right))) if type(op) in _OPERATORS:
                if 0 <= left < 2**40 and 0 <= right < (64 if isinstance(op, ast.Pow | ast.LShift) else 2**40):
                    return ast.Constant(_OPERATORS[type(op)](left, right))
        return node


def read_landmarks(source: str) -> Landmarks:
    """The search is in the text, so that it also covers inline CUDA."""
    text = source[:_MAX_SOURCE]
    try:
        fold = _Fold()
        fold.visit(parse(source))  # A constant may be defined below its use.
        text = ast.unparse(fold.visit(parse(source)))[:_MAX_SOURCE]
    except (RecursionError, ValueError, Refused):  # Some of a solution's files may be C++.
        pass

    def find(*patterns: str, least: int = _SMALLEST) -> tuple[int, ...]:
        found = (int(number) for pattern in patterns for number in re.findall(pattern, text))
        return tuple(dict.fromkeys(number for number in found if number >= least))

    masks = (mask + 1 for mask in find(rf"& ?{_NUMBER}\)? ?[=!]=", least=1) if not mask & (mask + 1))
    return Landmarks(
        moduli=tuple(dict.fromkeys((*find(rf"% ?{_NUMBER}", least=2), *masks))),
        limits=find(
            rf"(?:(?<![<>-])[<>]=?|[=!]=| in) ?[(\[]?{_NUMBER}", rf"(?<![%&] ){_NUMBER} ?(?:[<>]=?(?![<>])|[=!]=)"
        ),
        caps=find(rf"\b(?:min|max|minimum)\({_NUMBER},", rf"\b(?:min|max|minimum)\([^\n]{{1,80}}?, ?{_NUMBER}\)"),
        blocks=tuple(number for number in find(_NUMBER, least=16) if not number & (number - 1)),
        one=bool(re.search(r"(?:(?:[=!<]=|(?<![>-])>) ?1|(?:>=|(?<!<)<) ?2)(?![\w.])|squeeze\(\)", text)),
        equal=bool(re.search(r"(?m)^(?! *(?:assert|TORCH_CHECK)).*[=!]= ?\(?(?!torch\.|tl\.)[A-Za-z_]", text)),
    )
