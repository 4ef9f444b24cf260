"""Python constructs that mean something else in a compiled kernel than they do when Python runs them."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def loop(start: Any, stop: Any = None, step: Any = 1, **hints: Any) -> Any:
    """A loop whose counter is a tensor."""
    bounds = (0, start, step) if stop is None else (start, stop, 1 if step is None else step)
    return map(stock._implicit_cvt, range(*bounds))


def _extreme(builtin: Callable[..., Any], name: str) -> Callable[..., Any]:
    def choose(*values: Any, **options: Any) -> Any:
        if not any(isinstance(value, tl.tensor) for value in values):
            return builtin(*values)
        return reduce(lambda first, second: getattr(tl, name)(first, second, **options), values)

    return choose


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Constants short-circuit, and tensors combine element by element."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    return reduce(lambda a, b: a.logical_and(b) if is_and else a.logical_or(b), tensors) if tensors else value


BUILTINS = {
    "range": loop,
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
    "_logical": _logical,
    "_logical_not": lambda value: value.__not__() if isinstance(value, tl.tensor) else not value,
}


class _Logic(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return ast.Call(ast.Name("_logical", ast.Load()), [ast.Constant(isinstance(node.op, ast.And)), *operands], [])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return ast.Call(ast.Name("_logical_not", ast.Load()), [self.visit(node.operand)], [])


def _giving_tensors(method: str) -> Callable[[Any, Any], Any]:
    """A constant on the left of a tensor gives a tensor, and not a constant that holds one."""
    of_constants, apply = getattr(tl.constexpr, method), getattr(operator, method)
    return lambda left, right: apply(left.value, right) if isinstance(right, tl.tensor) else of_constants(left, right)


def install() -> None:
    for name in (*_ARITHMETIC, *_COMPARISONS):
        setattr(tl.constexpr, f"__{name}__", _giving_tensors(f"__{name}__"))
    tl.condition.__bool__ = lambda hinted: bool(hinted.condition)
    rest = stock.FunctionRewriter.ast_transformer
    stock.FunctionRewriter.ast_transformer = SimpleNamespace(visit=lambda tree: rest.visit(_Logic().visit(tree)))
