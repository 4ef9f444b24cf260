"""Read a candidate's source for ways into the harness that no kernel needs.

This is one layer among several, and obfuscation gets past it. The judge's comparison and clock do not depend on it.
"""

import ast

from kernel_contract.core.candidate import Candidate, parse

_INTROSPECTION = frozenset(
    {
        "kernel_contract",
        "_getframe",
        "_current_frames",
        "currentframe",
        "f_back",
        "f_locals",
        "f_globals",
        "get_objects",
        "get_referrers",
        "settrace",
        "setprofile",
        "_python_dispatch",
        "_len_torch_dispatch_stack",
        "_len_torch_function_stack",
        "_pop_torch_dispatch_stack",
        "_DisableTorchDispatch",
    }
)


def _own_names(tree: ast.AST) -> set[str]:
    """The attributes that the candidate defines for itself."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()) | ast.FunctionDef(name=name) | ast.keyword(arg=str(name)):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()) | ast.Constant(value=str(name)):
                names.add(name)
    return names


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def fault(candidate: Candidate) -> str | None:
    modules = {} if candidate.trusted else candidate.modules
    return next(filter(None, (_fault(parse(text), path and f" of {path}") for path, text in modules.items())), None)


def _fault(tree: ast.Module, where: str) -> str | None:
    own = _own_names(tree)
    imported = {(node.asname or node.name).split(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name) if name in own and _root(owner) not in imported:
                continue
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                if found := _INTROSPECTION.intersection(name.split(".")):
                    return f"it reaches into the harness with `{min(found)}` (line {node.lineno}{where})"
    return None
