"""The integers in a problem's source that may be sizes, and the same source with others in their place."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from kernel_contract.core.probe import Shape

_FACTORIES = {"rand", "randn", "randint", "zeros", "ones", "empty", "full", "normal"}
# Beside named sizes, a smaller literal is part of what the task means: 3 taps, or the 4 corners of a box.
_SMALLEST_BESIDE_NAMES = 8
Sites = dict[str, list[ast.expr]]


def _integer(node: ast.expr) -> int | None:
    """The value of an expression made of integer literals, such as `2048 * 2`."""
    if not all(isinstance(part, ast.Constant | ast.BinOp | ast.operator) for part in ast.walk(node)):
        return None
    value = eval(compile(ast.Expression(node), "<size>", "eval"), {})
    return value if type(value) is int and value > 0 else None


def _literals(name: str, target: ast.expr | None, value: ast.expr) -> Iterator[tuple[str, list[ast.expr]]]:
    if isinstance(value, ast.Tuple | ast.List):
        parts = (
            target.elts if isinstance(target, ast.Tuple | ast.List) and len(target.elts) == len(value.elts) else None
        )
        beside_names = not parts and not all(map(_integer, value.elts))
        for index, item in enumerate(value.elts):
            if beside_names and 0 < (_integer(item) or 0) < _SMALLEST_BESIDE_NAMES:
                continue
            part = parts[index] if parts else None
            yield from _literals(ast.unparse(part) if part else f"{name}[{index}]", part, item)
    elif _integer(value):
        yield name, [value]


def _assigned(body: list[ast.stmt]) -> Sites:
    """The integer literals that assignments give a name. A later assignment wins."""
    found: Sites = {}
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found.update(_literals("=".join(map(ast.unparse, targets)), targets[0], node.value))
    return found


def _constants(nodes: Iterable[ast.AST], value: int) -> list[ast.expr]:
    parts = (part for node in nodes for part in ast.walk(node))
    return [
        part for part in parts if isinstance(part, ast.Constant) and type(part.value) is int and part.value == value
    ]


def _shape_and_bounds(call: ast.Call) -> tuple[list[ast.expr], list[ast.expr]]:
    """A factory's dimensions, and the bounds of `randint`, which may be another tensor's size."""
    if (name := getattr(call.func, "attr", None)) not in _FACTORIES:
        return [], []
    given = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "size")]
    bounds = [argument for argument in call.args if isinstance(argument, ast.Constant) and name == "randint"]
    listed = next((argument.elts for argument in given if isinstance(argument, ast.Tuple | ast.List)), None)
    return listed or ([] if name in ("randint", "full", "normal") else call.args), list(bounds)


def _unnamed(tree: ast.Module, get_inputs: list[ast.stmt], get_init_inputs: list[ast.stmt]) -> Sites:
    """Dimensions written as numbers. Those of one value, equally far from the last axis, are one size."""
    calls = [_shape_and_bounds(node) for line in get_inputs for node in ast.walk(line) if isinstance(node, ast.Call)]
    all_literal = all(_integer(size) for sizes, _ in calls for size in sizes)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    by_value: dict[int, Sites] = defaultdict(lambda: defaultdict(list))
    for sizes, _ in calls:
        for axis, size in enumerate(sizes, -len(sizes)):
            value = _integer(size) or 0
            # If the model has the number written into it, so may a candidate.
            if value >= (2 if all_literal else _SMALLEST_BESIDE_NAMES) and not _constants(classes, value):
                by_value[value][f"the {value} on axis {axis}"].append(size)
    found: Sites = {}
    for value, sites in by_value.items():
        bounds = _constants((bound for _, bounds in calls for bound in bounds), value)
        if bounds or len(sites) == 1:
            together = [size for sizes in sites.values() for size in sizes]
            found[next(iter(sites))] = together + bounds + _constants(get_init_inputs, value)
        else:
            found |= sites
    return found


def _sites(tree: ast.Module) -> Sites:
    bodies = {node.name: node.body for node in tree.body if isinstance(node, ast.FunctionDef)}
    get_inputs, get_init_inputs = bodies.get("get_inputs", []), bodies.get("get_init_inputs", [])
    found, of_constructor = _assigned(tree.body), _assigned(get_init_inputs)
    for name, nodes in _assigned(get_inputs).items():
        twins = [node for node in of_constructor.get(name, []) if _integer(node) == _integer(nodes[0])]
        found.setdefault(name, nodes + twins)
    return found | _unnamed(tree, get_inputs, get_init_inputs)


def literal_values(tree: ast.Module) -> dict[str, int]:
    return {name: _integer(nodes[0]) or 0 for name, nodes in _sites(tree).items()}


class _Resize(ast.NodeTransformer):
    def __init__(self, values: dict[ast.expr, int]) -> None:
        self._values = values

    def visit(self, node: Any) -> Any:
        if node in self._values:
            return ast.copy_location(ast.Constant(self._values[node]), node)
        return self.generic_visit(node)


def resized(tree: ast.Module, shape: Shape) -> ast.Module:
    sites = _sites(tree)
    changed: ast.Module = _Resize({node: value for name, value in shape for node in sites[name]}).visit(tree)
    return changed
