"""Right variants of a solution: other tile sizes, and its blocks summed in the opposite order."""

import ast
from collections.abc import Iterator

from mutants import Site, Variant, apply, calls, kernels, nodes, text


def _smaller_tiles(tree: ast.Module) -> Site:
    settings = [node.value for node in tree.body if isinstance(node, ast.Assign) and text(node).startswith("BLOCK")]
    return [(size, str(max(size.value // 4, 16))) for size in nodes(settings, ast.Constant) if size.value > 16]


def _reversed_blocks(tree: ast.Module) -> Site:
    if calls(tree, "tl.cumsum") and not calls(tree, "tl.dot"):
        return []  # A scan has one order.
    loops = [call for call in calls(kernels(tree), "range") if len(call.args) == 3 and text(call.args[0]) == "0"]
    return [(loop, "range(({1} - 1) // {2} * {2}, -1, -{2})".format(*map(text, loop.args))) for loop in loops]


def retilings(task: str, source: str) -> Iterator[Variant]:
    for name, edit in (("smaller_tiles", _smaller_tiles), ("reversed_blocks", _reversed_blocks)):
        tree = ast.parse(source)
        if site := edit(tree):
            yield apply(task, name, tree, site)
