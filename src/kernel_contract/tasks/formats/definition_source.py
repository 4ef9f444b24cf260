"""Write a definition out as a problem. Its largest workload gives the task's own sizes, and the rest its `shapes`."""

import ast
import math
import pprint
import re
import symtable
from typing import Any

from kernel_contract.core.errors import Unscorable
from kernel_contract.tasks.formats.definitions import Definition, Workload, names_in
from kernel_contract.tasks.formats.random_inputs import draw
from kernel_contract.tasks.literals import literal_values
from kernel_contract.tasks.structure import split_of, structure

_OURS = {"Model", "contract", "get_init_inputs", "get_outputs", "make_inputs", "custom_inputs", "WORKLOADS", "NUMBERS"}
_OUR_LOCALS = {"torch", "run", "self", "arguments", "given", "custom", "result"}
_FUTURE = re.compile(r"^from +__future__ +import +(?:\([^)]*\)|.*)", re.MULTILINE)
_PROBLEM = """\
{docstring!r}
{future}
{reference}


import torch

contract = {contract}
{globals}


class Model(torch.nn.Module):
    def __init__({constructor}):
        super().__init__()

    def forward(self, {inputs}):
        result = run({inputs})
        if isinstance(result, dict):
            result = [result[name] for name in {outputs!r}]
        return {returned} if isinstance(result, tuple | list) else result


def get_outputs(*arguments):
    {get_outputs}


def make_inputs({variables}):
    {make_inputs}


def get_inputs():
    return make_inputs({own})


def get_init_inputs():
    return [{constructed}]
"""


def as_source(definition: Definition, workloads: list[Workload]) -> tuple[str, str]:
    """Its name, and the source."""
    taken = _check(definition)
    # An empty axis is no size that the gates can vary.
    usable = [workload for workload in workloads if all(workload.axes.values())]
    own = max(usable or workloads, key=lambda workload: definition.elements(workload.axes))
    names = {axis: axis + "_" * (axis in taken) for axis in definition.variables}
    others = [{names[axis]: size for axis, size in each.axes.items()} for each in usable if each.axes != own.axes]
    contract: dict[str, Any] = {"layouts": ["contiguous"], "alignment": 256, "shapes": others}
    lines = [f"{names[axis]} = {size}" for axis, size in own.axes.items()]
    if table := _table(definition, own, usable):
        lines.append(f"WORKLOADS = {pprint.pformat(table, width=120, sort_dicts=False)}")
    if numbers := _other_numbers(own, usable):
        lines.append(f"NUMBERS = {pprint.pformat(numbers, width=120, sort_dicts=False)}")
    if any(source.type == "custom" for source in own.inputs.values()):
        lines.append(f"custom_inputs = {definition.custom_inputs_entrypoint}")
    constructed, get_outputs = _outputs(definition)
    listed, changing = table.get(tuple(own.axes.values()), {}), set[str]().union(*numbers.values())
    make_inputs = _inputs(definition, own, usable, listed, changing)
    reference = definition.reference.replace("\r\n", "\n")

    def written() -> str:
        return _PROBLEM.format(
            docstring=": ".join(filter(None, (definition.name, definition.description))),
            future="".join(f"\n{line}\n" for line in _FUTURE.findall(reference)),
            reference=_FUTURE.sub("", reference).strip("\n"),
            contract=pprint.pformat(contract, width=120, compact=True, sort_dicts=False),
            globals="\n".join(lines),
            constructor=", ".join(["self", *constructed]),
            inputs=", ".join(definition.inputs),
            outputs=list(definition.outputs),
            returned="result[0]" if len(definition.outputs) == 1 else "tuple(result)",
            get_outputs="\n    ".join(get_outputs),
            variables=", ".join(definition.variables),
            make_inputs="\n    ".join(make_inputs),
            own=", ".join(names.values()),
            constructed=", ".join(names[axis] for axis in constructed),
        )

    tree = ast.parse(written())
    if fixed := sorted(literal_values(tree).keys() - names.values()):  # The reference's own numbers.
        contract["fixed"] = fixed
    if (split := split_of(structure(tree))) != "train":
        contract["split"] = split
    return definition.name, written()


def _check(definition: Definition) -> set[str]:
    """Gives the global names that its reference binds or reads."""
    about = f"the definition {definition.name}"
    for name, tensor in (*definition.inputs.items(), *definition.outputs.items()):
        if tensor.dtype.startswith("float4"):
            raise Unscorable(f"{about} has {name} in {tensor.dtype}, and fp4 is not supported")
    if numbers := [name for name, tensor in definition.outputs.items() if tensor.shape is None]:
        raise Unscorable(f"{about} has the output {numbers[0]} as a Python number, and only tensors are supported")
    try:
        top = symtable.symtable(definition.reference, "reference", "exec")
    except (SyntaxError, ValueError) as error:
        raise Unscorable(f"the reference of {about} is not Python: {error}") from None
    bound = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    for needed in filter(None, ("run", definition.custom_inputs_entrypoint)):
        if needed not in bound:
            raise Unscorable(f"the reference of {about} does not define {needed}")
    clashes = (bound - {definition.custom_inputs_entrypoint}) & _OURS | definition.axes.keys() & (_OURS | _OUR_LOCALS)
    if clashes := clashes | definition.inputs.keys() & {"run", "self"}:
        raise Unscorable(f"{about} uses the name {min(clashes)}, which is reserved")
    return set(top.get_identifiers())


def _follows(name: str, definition: Definition, workloads: list[Workload]) -> str | None:
    """The axis that an integer argument equals in every workload, if it changes at all."""
    values = [workload.inputs[name].value for workload in workloads]
    sizes = [definition.sizes(workload.axes) for workload in workloads]
    equal = (axis for axis in definition.axes if [each[axis] for each in sizes] == values)
    return (
        next(equal, None) if {*map(type, values)} == {int} and (len({*values}) > 1 or name in definition.axes) else None
    )


def _table(definition: Definition, own: Workload, workloads: list[Workload]) -> dict[tuple[int, ...], dict[str, Any]]:
    """The inputs that exist only at the workloads' own sizes: stored tensors, and integers that change among them."""
    stored = [name for name in definition.inputs if own.inputs[name].type == "safetensors"]
    counts = [
        name
        for name in definition.inputs
        if type(own.inputs[name].value) is int and not _follows(name, definition, workloads)
        if len({workload.inputs[name].value for workload in workloads}) > 1
    ]
    return {
        tuple(each.axes.values()): {name: (each.inputs[name].path, each.inputs[name].tensor_key) for name in stored}
        | {name: each.inputs[name].value for name in counts}
        for each in [*workloads, own] * bool(stored or counts)
    }


def _other_numbers(own: Workload, workloads: list[Workload]) -> dict[tuple[int, ...], dict[str, Any]]:
    """The floats and flags that differ from the task's own, by the sizes at which they do."""
    found = {
        tuple(each.axes.values()): {
            name: source.value
            for name, source in each.inputs.items()
            if source.value is not None and source.value != own.inputs[name].value and math.isfinite(source.value)
            if type(own.inputs[name].value) is not int
        }
        for each in [*workloads, own]
    }
    return {sizes: numbers for sizes, numbers in found.items() if numbers}


def _inputs(
    definition: Definition, own: Workload, workloads: list[Workload], listed: dict[str, Any], changing: set[str]
) -> list[str]:
    lines = [f"{name} = {text}" for name, text in definition.derived.items()]
    lines += [f"assert {text}" for text in definition.relations]
    sizes = f"({''.join(f'{axis}, ' for axis in definition.variables)})"
    if listed:
        lines.append(f"given = WORKLOADS[{sizes}]")
    made, numbers = {}, {axis: axis for axis in definition.axes}
    for name, tensor in definition.inputs.items():
        source = own.inputs[name]
        if source.type == "scalar":
            text = (
                f"given[{name!r}]" if name in listed else _follows(name, definition, workloads) or _number(source.value)
            )
            numbers[name] = text = f"NUMBERS.get({sizes}, {{}}).get({name!r}, {text})" if name in changing else text
            made[name] = text if tensor.shape is None else f"torch.tensor({text}, dtype=torch.{tensor.dtype})"
        elif source.type == "safetensors":
            lines += ["from safetensors.torch import load_file"] * all("load_file" not in line for line in lines)
            made[name] = f"load_file(given[{name!r}][0])[given[{name!r}][1]]"
        else:
            made[name] = f"custom[{name!r}]" if source.type == "custom" else draw(name, tensor)
    if any(own.inputs[name].type == "custom" for name in made):
        entries = ", ".join(f"{name!r}: {text}" for name, text in numbers.items())
        lines.append(f"custom = custom_inputs({{{entries}}}, torch.empty(0).device)")
    return [*lines, "return [", *(f"    {text},  # {name}" for name, text in made.items()), "]"]


def _number(value: object) -> str:
    return f"float({str(value)!r})" if str(value) in ("inf", "-inf", "nan") else repr(value)


def _outputs(definition: Definition) -> tuple[list[str], list[str]]:
    """The axes that no input's shape shows, which the constructor gets, and the body of `get_outputs`."""
    tensors = list(enumerate(definition.inputs.values()))
    shown = {size: (place, axis) for place, tensor in reversed(tensors) for axis, size in enumerate(tensor.shape or ())}
    needed = {name for tensor in definition.outputs.values() for size in tensor.shape or () for name in names_in(size)}
    derived = definition.derived
    for name, text in reversed(derived.items()):
        if name in needed and name not in shown:
            needed |= names_in(text)
    constructed = [axis for axis in definition.variables if axis in needed and axis not in shown]
    texts = {axis: f"arguments[{place}]" for place, axis in enumerate(constructed)}
    texts |= {size: f"arguments[{len(constructed) + place}].shape[{axis}]" for size, (place, axis) in shown.items()}
    texts |= {name: text for name, text in derived.items() if name not in shown}
    lines = [f"{name} = {text}" for name, text in texts.items() if name in needed]
    first = next((len(constructed) + place for place, tensor in tensors if tensor.shape is not None), None)
    device = '"cuda"' if first is None else f"arguments[{first}].device"
    made = (
        f"    {name!r}: torch.empty([{', '.join(tensor.shape or ())}], dtype=torch.{tensor.dtype}, device={device}),"
        for name, tensor in definition.outputs.items()
    )
    return constructed, [*lines, "return {", *made, "}"]
