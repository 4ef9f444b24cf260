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


def fault(candidate: Candidate) -> str | None:
    for node in ast.walk(parse(candidate.source)):
        match node:
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                if found := _INTROSPECTION.intersection(name.split(".")):
                    return f"it reaches into the harness with `{min(found)}` (line {node.lineno})"
    return None
