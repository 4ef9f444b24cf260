"""Python constructs that mean something else in a compiled kernel than they do when Python runs them."""

import ast
import operator
from collections.abc import Callable, Iterator
from functools import reduce
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

from kernel_contract.runner.cpu.arithmetic import scalar

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class BranchOnBlock(Exception):
    """The compiler refuses that, so this is a function of scalars that was given whole blocks."""


def _test(value: Any) -> Any:
    if isinstance(value, tl.tensor) and value.handle.data.size > 1:
        raise BranchOnBlock
    return value


def loop(arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named_hints: Any) -> Iterator[Any]:
    """Its counter is a tensor of its bounds' common type. Only a constant step can make it count down."""
    bounds = *((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step
    semantic = stock.interpreter_semantic
    dtype = reduce(semantic.integer_promote_impl, (semantic.to_tensor(bound).dtype for bound in bounds))
    counts = range(*bounds)
    if isinstance(step, tl.tensor) and counts.step < 0:
        counts = range(0)
    return (scalar(count, dtype) for count in counts)


def _assigned(value: Any, annotation: Any = None) -> Any:
    """Assignment makes a tensor of each number, within tuples too."""
    if annotation is tl.constexpr:
        return value
    if isinstance(value, tuple | list):
        items = [*map(_assigned, value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return stock.interpreter_semantic.to_tensor(value, False)


def _conditional(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    value = then() if _test(test) else otherwise()
    return _assigned(value) if isinstance(test, tl.tensor) else value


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


# No kernel can shadow a name in brackets.
BUILTINS = {
    "range": loop,
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
    "<assigned>": _assigned,
    "<conditional>": _conditional,
    "<test>": _test,
    "<unwrapped>": getattr,
    "<logical>": _logical,
    "<logical_not>": lambda value: value.__not__() if isinstance(value, tl.tensor) else not value,
}


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


class _AsCompiled(ast.NodeTransformer):
    def __init__(self) -> None:
        self._declared: set[str] = set()  # As in `a: tl.constexpr`, before the value is given.

    def _deferred(self, node: ast.expr) -> ast.Lambda:
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        return ast.Lambda(nothing, self.visit(node))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if not any(isinstance(each, ast.Name) and each.id in self._declared for each in ast.walk(node.targets[0])):
            node.value = _call("<assigned>", node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is None:
            self._declared.add(ast.unparse(node.target))
        else:
            node.value = _call("<assigned>", self.visit(node.value), node.annotation)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """The interpreter holds constants and tuples as plain Python values, which have no `value` or `values`."""
        if node.attr in ("value", "values") and isinstance(node.value, ast.Name) and isinstance(node.ctx, ast.Load):
            return _call("<unwrapped>", node.value, ast.Constant(node.attr), node.value)
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        node.test = _call("<test>", node.test)
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return _call("<conditional>", self.visit(node.test), self._deferred(node.body), self._deferred(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return _call("<logical>", ast.Constant(isinstance(node.op, ast.And)), *map(self._deferred, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _call("<logical_not>", self.visit(node.operand))


def _giving_tensors(method: str) -> Callable[[Any, Any], Any]:
    """A constant on the left of a tensor gives a tensor, and not a constant that holds one."""
    of_constants, apply = getattr(tl.constexpr, method), getattr(operator, method)
    return lambda left, right: apply(left.value, right) if isinstance(right, tl.tensor) else of_constants(left, right)


def install() -> None:
    for name in (*_ARITHMETIC, *_COMPARISONS):
        setattr(tl.constexpr, f"__{name}__", _giving_tensors(f"__{name}__"))
    tl.condition.__bool__ = lambda hinted: bool(hinted.condition)
    tl.tuple.__radd__ = lambda right, left: tl.tuple([*left, *right])  # As in `[2] + x.shape`.
    rest = stock.FunctionRewriter.ast_transformer
    rest.visit_Assign = rest.generic_visit  # Ours takes its place.
    stock.FunctionRewriter.ast_transformer = SimpleNamespace(visit=lambda tree: rest.visit(_AsCompiled().visit(tree)))
