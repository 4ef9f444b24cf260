"""What a task's text says about it, found without running it."""

import ast
import re
from functools import lru_cache
from typing import Any, NamedTuple

from kernel_contract.core.contract import Contract, Split, parse_contract
from kernel_contract.core.errors import Unscorable
from kernel_contract.tasks.structure import split_of, structure

# A docstring, imports and the contract, as most tasks begin. Matching this takes a twentieth of a parse.
_USUAL_START = re.compile(
    r'"""(?P<summary>\S[^"\\\n\t]*)(?:\n[^"\\]*)?"""\s*(?:(?:import|from) [\w. ,]*\n\s*)*'
    r"(?P<contract>contract = \{(?:[^\n]*|(?:\n [^\n]*)*\n)\})\n"
)


class Declared(NamedTuple):
    split: Split
    level: int | None
    family: str | None
    dtypes: tuple[str, ...]
    backward: bool
    summary: str
    imported: bool  # It has no contract, and its split follows from its structure.


def declared(tree: ast.Module) -> Declared:
    """Raises Unscorable."""
    contract, imported = _contract(tree), not _contracts(tree)
    split = split_of(structure(tree)) if imported else contract.split
    summary = (ast.get_docstring(tree) or "").partition("\n")[0]
    return Declared(split, contract.level, contract.family, contract.dtypes, contract.backward, summary, imported)


def declared_at_start(source: str) -> Declared | None:
    """The same, if it begins in the usual way. The rest of it is not parsed."""
    if (start := _usual_start(source)) and (found := _declared_by(start["contract"])):
        return found._replace(summary=start["summary"])
    return None


def _usual_start(source: str) -> re.Match[str] | None:
    start = _USUAL_START.match(source)
    return start if start and source.find("contract", start.end()) < 0 and _declared_by(start["contract"]) else None


@lru_cache(maxsize=4096)
def _declared_by(contract: str) -> Declared | None:
    try:
        return declared(ast.parse(contract))
    except (SyntaxError, Unscorable):  # A parse of the whole file gives the cause.
        return None


def _contracts(tree: ast.Module) -> list[ast.expr]:
    return [
        node.value
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        if "contract" in map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target])
    ]


def without_split(source: str) -> str:
    """For a prompt: a policy could act otherwise where it is evaluated."""
    if start := _usual_start(source):
        return source[: start.start("contract")] + _hidden(start["contract"]) + source[start.end("contract") :]
    return _hidden(source)


@lru_cache(maxsize=4096)
def _hidden(source: str) -> str:
    for value in reversed(_contracts(ast.parse(source))):
        for node in ast.walk(value):
            pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
            spans = [(key, item) for key, item in pairs if isinstance(key, ast.Constant) and key.value == "split"]
            for first, last in [(node, node)] if isinstance(node, ast.keyword) and node.arg == "split" else spans:
                source = _without_entry(source, first, last)
    return re.sub(r"""(?m)^contract\[["']split["']\] *=.*\n?""", "", source)


def _without_entry(source: str, first: Any, last: Any) -> str:
    lines = source.encode().splitlines(keepends=True)  # Offsets count bytes.
    before = b"".join(lines[: first.lineno - 1]) + lines[first.lineno - 1][: first.col_offset]
    after = lines[last.end_lineno - 1][last.end_col_offset :] + b"".join(lines[last.end_lineno :])
    return (before + re.sub(rb"^[ \t]*,?[ \t]*(#.*)?\s*", b"", after)).decode()


def _contract(tree: ast.Module) -> Contract:
    entries: list[tuple[object, ast.expr]] = []
    match _contracts(tree)[-1:]:
        case [ast.Dict(keys=keys, values=items)]:
            entries = [
                (key.value, item) for key, item in zip(keys, items, strict=True) if isinstance(key, ast.Constant)
            ]
        case [ast.Call(func=ast.Name(id="dict"), keywords=keywords)]:
            entries = [(each.arg, each.value) for each in keywords if each.arg]
    declared = {}
    for name, value in entries:
        try:
            declared[name] = ast.literal_eval(value)
        except ValueError:
            if name in ("split", "level", "family"):
                raise Unscorable(f"the problem's contract is invalid: {name} must be a literal") from None
    return parse_contract(declared)
