"""The split, operator family and level of any problem. An undeclared family comes from the operators that it calls."""

import ast
import re
from typing import NamedTuple

from kernel_contract.core.contract import Split
from kernel_contract.core.errors import Unscorable
from kernel_contract.tasks.declared import declared

# The first that matches any name in the problem's classes, so a fusion counts under its heaviest operator.
_PATTERNS = {
    "attention": r".*attention.*|transformer.*",
    "recurrent": r"lstm.*|gru.*|rnn.*",
    "convolution": r"conv(_?transpose)?\dd",
    "matmul": r"(bi)?linear|matmul|(add|badd)?b?mm|mv|einsum",
    "loss": r".*loss|cross_?entropy|kl_div",
    "norm": r".*norm(\dd|alize)?",
    "softmax": r"(log_?)?softmax|logsumexp",
    "pooling": r".*pool\dd",
    "scan": r"cum(sum|prod|max|min)",
    "embedding": r"embedding.*|gather|index_select|scatter.*",
    "top_k": r"topk|(arg)?sort",
    "reduction": r"sum|mean|a?max|a?min|argmax|argmin|prod|var|std",
    "activation": r".*elu6?|.*sigmoid|.*tanh|silu|.*swish|mish|softplus|softsign",
}


class Kind(NamedTuple):
    split: Split
    family: str
    level: int | None = None  # If it declares one.


def classify(source: str) -> Kind:
    try:
        tree = ast.parse(source)
        contract = declared(tree)
    except (Unscorable, SyntaxError, ValueError, RecursionError):
        return Kind("train", "other")
    nodes = [node for top in tree.body if isinstance(top, ast.ClassDef) for node in ast.walk(top)]
    names = {
        node.func.attr.lower() for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    }
    names |= {"matmul" for node in nodes if isinstance(node, ast.MatMult)}
    found = (family for family, pattern in _PATTERNS.items() if any(re.fullmatch(pattern, name) for name in names))
    return Kind(contract.split, contract.family or next(found, "other"), contract.level)
