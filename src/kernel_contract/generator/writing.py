"""Write a task's file, laid out as a formatter would."""

import json
import re
import textwrap
from collections.abc import Iterable

from kernel_contract.generator.draft import Parts

_WIDTH = 120
_FILE = '''\
"""{summary}

Sizes are from {origin}.
"""

{imports}

{contract}
{sizes}


class Model(nn.Module):
{constructor}{forward}


def get_inputs():
{inputs}


def get_init_inputs():
    return [{arguments}]
'''


def _listed(opening: str, items: Iterable[str], closing: str, depth: int) -> str:
    items, indent = list(items), "    " * depth
    if len(line := f"{indent}{opening}{', '.join(items)}{closing}") <= _WIDTH:
        return line
    return "\n".join([indent + opening, *(f"{indent}    {item}," for item in items), indent + closing])


def _literal(value: object) -> str:
    match value:
        case str():
            return json.dumps(value)
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case dict():
            return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    return repr(value)


def _summary(steps: list[str]) -> str:
    phrases = [re.sub(r"\bit\b", "the input", steps[0], count=1), *steps[1:]]
    text = f"{', '.join(phrases[:-1])}, then {phrases[-1]}." if len(phrases) > 1 else f"{phrases[0]}."
    if len(text) > _WIDTH - 3:
        half = max(count for count in range(1, len(phrases) // 2 + 1) if len(", ".join(phrases[:count])) < _WIDTH - 4)
        rest = textwrap.fill(f"Then {', '.join(phrases[half:-1])}, and {phrases[-1]}.", _WIDTH)
        text = f"{', '.join(phrases[:half])}.\n{rest}"
    return text[0].upper() + text[1:]


def _contract(parts: Parts, split: str) -> str:
    dtypes = ["float32"] * (not parts.has_products) + ["float16", "bfloat16"]
    entries = {
        "family": parts.family,
        "level": parts.level,
        "split": split,
        "dtypes": ["float32"] if parts.dtype == "float32" else dtypes,
        **({"backward": True} if parts.backward else {}),
        "domain": parts.domain,
        "allowed_ops": list(parts.allowed_ops),
        **parts.terms,
    }
    return _listed("contract = {", (f'"{name}": {_literal(value)}' for name, value in entries.items()), "}", 0)


def _block(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), " " * 8)


def source_of(parts: Parts, split: str) -> str:
    def used(text: str) -> list[str]:
        words = set(re.findall(r"\w+", text))
        return [name for name in parts.sizes if name in words]

    members = [f"self.{name} = {value}" for name, value in parts.members.items()]
    arguments = [*used(" ".join(parts.members.values())), *parts.settings]
    constructor = (
        f"    def __init__({', '.join(['self', *arguments])}):\n{_block(['super().__init__()', *members])}\n\n"
    )
    signature = _listed("def forward(", ["self", *parts.inputs], "):", 1)
    returned = f"return {', '.join(parts.results)}"
    ending = _block([returned]) if len(returned) + 8 <= _WIDTH else _listed("return (", parts.results, ")", 2)
    forward = "\n".join(filter(None, [signature, _block(parts.lines), ending]))
    needed = used(" ".join([*parts.inputs.values(), *arguments, *parts.derived.values()]))
    sizes = {name: parts.sizes[name] for name in needed if name not in parts.derived}
    imports = ["import torch", *["import torch.nn.functional as F"] * ("F." in forward), "from torch import nn"]
    return _FILE.format(
        summary=_summary(parts.phrases),
        origin=parts.origin,
        imports="\n".join(imports),
        contract=_contract(parts, split),
        sizes="\n".join(
            f"{', '.join(group)} = {', '.join(map(str, group.values()))}"
            for group in (sizes, parts.derived, parts.settings)
            if group
        ).replace("e-0", "e-"),
        constructor=constructor * bool(members),
        forward=forward.replace("e-0", "e-"),
        inputs=_listed("return [", parts.inputs.values(), "]", 1),
        arguments=", ".join(arguments),
    )
