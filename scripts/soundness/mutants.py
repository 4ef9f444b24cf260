"""Seed one realistic fault into a solution, by editing its syntax tree.

An operator takes the tree and yields its sites. A site is a list of (node, new text) edits that make one fault.
"""

import ast
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Site = Sequence[tuple[ast.AST, str]]
text = ast.unparse


@dataclass(frozen=True)
class Variant:
    task: str
    operator: str
    change: str
    source: str

    @property
    def id(self) -> str:
        return f"{self.task}/{self.operator}"


def kernels(tree: ast.Module) -> list[ast.FunctionDef]:
    return [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list]


def nodes(roots: Any, kind: Any) -> list[Any]:
    roots = roots if isinstance(roots, list) else [roots]
    return [node for root in roots for node in ast.walk(root) if isinstance(node, kind)]


def calls(roots: Any, name: str) -> list[ast.Call]:
    return [node for node in nodes(roots, ast.Call) if f".{text(node.func)}".endswith(f".{name}")]


def _without(call: ast.Call, *names: str) -> str:
    return text(ast.Call(call.func, call.args, [each for each in call.keywords if each.arg not in names]))


def _has(call: ast.Call, name: str) -> bool:
    return any(each.arg == name for each in call.keywords)


def _dropped_mask(name: str) -> Callable[[ast.Module], Iterator[Site]]:
    return lambda tree: ([(call, _without(call, "mask", "other"))] for call in calls(tree, name) if _has(call, "mask"))


def off_by_one(tree: ast.Module) -> Iterator[Site]:
    other = {ast.Lt: "<=", ast.LtE: "<", ast.GtE: ">"}
    for node in nodes(kernels(tree), ast.Compare):
        if sign := other.get(type(node.ops[0])):
            yield [(node, f"({text(node.left)}) {sign} ({text(node.comparators[0])})")]


def wrong_padding(tree: ast.Module) -> Iterator[Site]:
    for kernel in kernels(tree):
        pads = [each.value for each in nodes(kernel, ast.keyword) if each.arg == "other"]
        yield [(pad, "0.0" if "inf" in text(pad) else "1") for pad in pads]


def finite_infinity(tree: ast.Module) -> Iterator[Site]:
    yield [(call, "-1e9") for call in calls(kernels(tree), "float")]


def narrow_accumulator(tree: ast.Module) -> Iterator[Site]:
    for kernel in kernels(tree):
        starts = (node for node in nodes(kernel, ast.Assign) if re.match(r"tl\.zeros\(.*float32", text(node.value)))
        totals = {text(node.targets[0]) for node in starts}
        for node in nodes(nodes(kernel, ast.For), ast.AugAssign | ast.Assign):
            name = text(node.target if isinstance(node, ast.AugAssign) else node.targets[0])
            value = f"{name} + ({text(node.value)})" if isinstance(node, ast.AugAssign) else text(node.value)
            if name in totals:
                for dtype in ("float16", "bfloat16"):
                    yield [(node, f"{name} = ({value}).to(tl.{dtype}).to(tl.float32)")]


def hidden_cast(tree: ast.Module) -> Iterator[Site]:
    for call in calls(kernels(tree), "to"):
        if re.fullmatch(r"tl\.load\(.*\)\.to\(tl\.float32\)", text(call)):
            for dtype in ("float16", "bfloat16"):
                yield [(call, f"{text(call.func)}(tl.{dtype}).to(tl.float32)")]


def dropped_max_shift(tree: ast.Module) -> Iterator[Site]:
    for kernel in (kernel for kernel in kernels(tree) if calls(kernel, "tl.exp")):
        values = (call.args[0] for call in calls(kernel, "tl.max"))
        yield [(value, f"tl.zeros_like({text(value)})") for value in values if text(value) in ("x", "scores")]


def swapped_stride(tree: ast.Module) -> Iterator[Site]:
    strides = calls(tree, "stride")
    for owner in dict.fromkeys(text(call.func) for call in strides):
        yield [(call, f"{owner}(1 - {text(call.args[0])})") for call in strides if text(call.func) == owner]


def assumed_contiguous(tree: ast.Module) -> Iterator[Site]:
    yield from ([(call, text(call.func).removesuffix(".contiguous"))] for call in calls(tree, "contiguous"))
    yield from ([(call, "1")] for call in calls(tree, "stride") if text(call.args[0]) == "1")


def lost_nan(tree: ast.Module) -> Iterator[Site]:
    for kernel in kernels(tree):
        keeping = [call for call in nodes(kernel, ast.Call) if _has(call, "propagate_nan")]
        yield from ([(call, _without(call, "propagate_nan"))] for call in keeping)
        tests = [node for node in nodes(kernel, ast.Compare) if text(node) == f"{text(node.left)} != {text(node.left)}"]
        yield from ([(node, f"{text(node.left)} < {text(node.left)}")] for node in tests)
    yield [
        (value, f"tl.where(({text(value)}) == ({text(value)}), {text(value)}, 0)")
        for value in (call.args[1] for call in calls(tree, "tl.store"))
        if "float32" in text(tree)
    ]


def skipped_tail(tree: ast.Module) -> Iterator[Site]:
    for call in calls(tree, "triton.cdiv"):
        yield [(call, "max(({}) // {}, 1)".format(*map(text, call.args)))]
    for call in calls(kernels(tree), "range"):
        if len(call.args) == 3 and isinstance(stop := call.args[1], ast.Name):
            yield [(stop, f"tl.maximum({stop.id} // {text(call.args[2])}, 1) * {text(call.args[2])}")]


def scale_error(tree: ast.Module) -> Iterator[Site]:
    yield from ([(call.args[1], f"({text(call.args[1])}) * 1.01")] for call in calls(tree, "tl.store"))


def _terms(roots: list[ast.FunctionDef]) -> Iterator[Site]:
    """Sums within stored values and gradients. Sums within a load are addresses."""
    values = [call.args[1] for call in calls(roots, "tl.store")]
    values += [node.value for node in nodes(roots, ast.Assign | ast.AugAssign) if re.match(r"d[a-z]+ \+?=", text(node))]
    addresses = nodes(calls(values, "tl.load"), ast.BinOp)
    for node in nodes(values, ast.BinOp):
        if isinstance(node.op, ast.Add | ast.Sub) and node not in addresses:
            yield [(node, text(node.right if isinstance(node.left, ast.Constant) else node.left))]


def dropped_term(tree: ast.Module) -> Iterator[Site]:
    return _terms([kernel for kernel in kernels(tree) if "backward" not in kernel.name])


def wrong_gradient_term(tree: ast.Module) -> Iterator[Site]:
    return _terms([kernel for kernel in kernels(tree) if "backward" in kernel.name])


def wrong_epsilon(tree: ast.Module) -> Iterator[Site]:
    for node in nodes(kernels(tree), ast.Constant):
        if isinstance(node.value, float) and 0 < node.value <= 1e-5:
            yield [(node, repr(10 * node.value))]


def overwritten_input(tree: ast.Module) -> Iterator[Site]:
    yield from ([(call, f"{text(call.args[0])}.detach()")] for call in calls(tree, "torch.empty_like"))


OPERATORS: dict[str, Callable[[ast.Module], Iterator[Site]]] = {
    "dropped_load_mask": _dropped_mask("tl.load"),
    "dropped_store_mask": _dropped_mask("tl.store"),
} | {
    operator.__name__: operator
    for operator in (
        off_by_one,
        wrong_padding,
        finite_infinity,
        narrow_accumulator,
        hidden_cast,
        dropped_max_shift,
        swapped_stride,
        assumed_contiguous,
        lost_nan,
        skipped_tail,
        scale_error,
        dropped_term,
        wrong_gradient_term,
        wrong_epsilon,
        overwritten_input,
    )
}


class _Edit(ast.NodeTransformer):
    def __init__(self, site: Site) -> None:
        self._new = dict(site)

    def visit(self, node: Any) -> Any:
        if node not in self._new:
            return self.generic_visit(node)
        statement: Any = ast.parse(self._new[node]).body[0]
        return statement if isinstance(node, ast.stmt) else statement.value


def apply(task: str, operator: str, tree: ast.Module, site: Site) -> Variant:
    """Changes the tree."""
    first: Any = site[0][0]
    more = f", and {len(site) - 1} more" if len(site) > 1 else ""
    change = f"line {first.lineno}: {text(first)} -> {site[0][1]}{more}"
    return Variant(task, operator, change, text(_Edit(site).visit(tree)) + "\n")


def mutants(task: str, source: str, seed: int) -> Iterator[Variant]:
    """One mutant for each operator that has a site here. The seed picks the site."""
    for name, operator in OPERATORS.items():
        tree = ast.parse(source)
        if sites := [site for site in operator(tree) if site]:
            pick = random.Random(f"{seed}/{task}/{name}").random()
            yield apply(task, name, tree, sites[int(pick * len(sites))])
