"""Read and check a definition and its workloads, as SOL-ExecBench and FlashInfer-Bench store them."""

import ast
import json
import keyword
import math
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, ValidationError, model_validator

from kernel_contract.core.errors import Unscorable, first_fault

FILE = "definition.json"
_WORKLOADS = "workload.jsonl"
_ARITHMETIC = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Constant, ast.Name, ast.Load)


def _identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{name!r} is not a Python name")
    return name


def _expression(text: str) -> str:
    try:
        return ast.unparse(ast.parse(text.strip(), mode="eval"))
    except SyntaxError:
        raise ValueError(f"{text!r} is not an expression") from None


def _arithmetic(text: str) -> str:
    if not all(isinstance(node, _ARITHMETIC) for node in ast.walk(ast.parse(text, mode="eval"))):
        raise ValueError(f"{text!r} is more than arithmetic on axes")
    return text


def names_in(expression: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}


Name = Annotated[str, AfterValidator(_identifier)]
Expression = Annotated[str, AfterValidator(_expression)]
Size = Annotated[Expression, AfterValidator(_arithmetic)]
Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1", "float4_e2m1fn_x2",
    "int64", "int32", "int16", "int8", "uint8", "bool",
]  # fmt: skip


class Const(BaseModel):
    type: Literal["const"]
    value: NonNegativeInt


class Var(BaseModel):
    type: Literal["var"]


class Expr(BaseModel):
    type: Literal["expr"]
    expression: Size


class Tensor(BaseModel, coerce_numbers_to_str=True):
    shape: list[Size] | None  # None for a Python number.
    dtype: Dtype
    description: str | None = None


class Definition(BaseModel):
    name: str
    description: str | None = None
    axes: dict[Name, Annotated[Const | Var | Expr, Field(discriminator="type")]]
    inputs: dict[Name, Tensor]
    outputs: dict[Name, Tensor] = Field(min_length=1)
    reference: str
    constraints: list[Expression] | None = None
    custom_inputs_entrypoint: Name | None = None

    @property
    def variables(self) -> list[str]:
        return [name for name, axis in self.axes.items() if isinstance(axis, Var)]

    @property
    def derived(self) -> dict[str, str]:
        """The other axes as Python, each after those that it needs."""
        found = {name: str(axis.value) for name, axis in self.axes.items() if isinstance(axis, Const)}
        for name, axis in self.axes.items():
            if isinstance(axis, Expr):
                found[name] = f"int({axis.expression})" if " / " in axis.expression else axis.expression
        order = TopologicalSorter({name: sorted(names_in(text)) for name, text in found.items()}).static_order()
        return {name: found[name] for name in order if name in found}

    @property
    def relations(self) -> list[str]:
        """The constraints on axes alone. The others are about stored tensors, which never change."""
        return [text for text in self.constraints or () if names_in(text) <= self.axes.keys()]

    def sizes(self, variables: dict[str, int]) -> dict[str, int]:
        found = dict(variables)
        for name, text in self.derived.items():
            found[name] = eval(text, {}, found)
        return found

    def elements(self, variables: dict[str, int]) -> int:
        sizes, tensors = self.sizes(variables), (*self.inputs.values(), *self.outputs.values())
        return sum(math.prod(eval(size, {}, sizes) for size in tensor.shape or ()) for tensor in tensors)

    @model_validator(mode="after")
    def _names_its_axes(self) -> Self:
        uses = [(name, tensor.shape or []) for name, tensor in (*self.inputs.items(), *self.outputs.items())]
        uses += [(name, [axis.expression]) for name, axis in self.axes.items() if isinstance(axis, Expr)]
        for name, sizes in uses:
            if unknown := set[str]().union(*map(names_in, sizes)) - self.axes.keys():
                raise ValueError(f"{name} uses {min(unknown)}, which is not among the axes")
        try:
            _ = self.derived
        except CycleError as error:
            raise ValueError(f"the axis {error.args[1][0]} is defined by itself") from None
        return self


class Source(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: str | None = None
    tensor_key: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for field in {"scalar": ["value"], "safetensors": ["path", "tensor_key"]}.get(self.type, []):
            if getattr(self, field) is None:
                raise ValueError(f"a source of type {self.type} needs a {field}")
        return self


class Workload(BaseModel):
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Source] = {}


def find(folder: Path) -> set[Path]:
    """The definitions under a folder: those with a folder of their own, and the files of a FlashInfer trace set."""
    files = {path for path in folder.rglob("*.json") if path.name == FILE or _in_trace_set(path)}
    return {path.parent if path.name == FILE else path for path in files}


def by_name(folder: Path) -> dict[str, Path]:
    found = {}
    for path in sorted(find(folder)):
        with suppress(OSError, ValueError, LookupError, TypeError):  # Whoever asks for it by its path hears why.
            found[json.loads((path / FILE if path.is_dir() else path).read_bytes())["name"]] = path
    return found


def _in_trace_set(path: Path) -> Path | None:
    """Its workloads, which lie in a tree beside `definitions`."""
    roots = (folder for folder in path.resolve().parents if folder.name == "definitions")
    beside = (root.with_name("workloads") / path.resolve().relative_to(root).with_suffix(".jsonl") for root in roots)
    return next((file for file in beside if file.is_file()), None)


def _text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def _parsed(text: str, model: Any, where: str) -> Any:
    try:
        found = json.loads(text)
        # A trace set wraps each workload in a record of its evaluation.
        return model.model_validate(found.get("workload", found) if isinstance(found, dict) else found)
    except ValidationError as error:
        raise Unscorable(f"{where} is malformed: {first_fault(error)}") from None
    except (ValueError, RecursionError) as error:
        raise Unscorable(f"{where} is not valid JSON: {error}") from None


def read(path: Path) -> tuple[Definition, list[Workload]]:
    """Raises Unscorable, or what reading a file does."""
    definition = _parsed(_text(path), Definition, f"the definition {path}")
    if not (file := _in_trace_set(path) or path.with_name(_WORKLOADS)).is_file():
        raise Unscorable(f"the definition {path} has no {_WORKLOADS} beside it")
    workloads = []
    for number, line in enumerate(_text(file).split("\n"), 1):
        if line.strip():
            workloads.append(workload := _parsed(line, Workload, where := f"line {number} of {file}"))
            if fault := _mismatch(definition, workload):
                raise Unscorable(f"{where} {fault}")
            for source in workload.inputs.values():
                source.path = source.path and _stored(source.path, file, where)
    if not workloads:
        raise Unscorable(f"{file} holds no workload")
    return definition, workloads


def _mismatch(definition: Definition, workload: Workload) -> str | None:
    if missing := [name for name in definition.variables if name not in workload.axes]:
        return f"gives no size for the axis {missing[0]}"
    for name in workload.axes.keys() & definition.inputs.keys() - definition.axes.keys():  # A number among the axes.
        if definition.inputs[name].shape is None:
            workload.inputs[name] = Source(type="scalar", value=workload.axes[name])
    workload.axes = {name: workload.axes[name] for name in definition.variables}
    for name, tensor in definition.inputs.items():
        kind = workload.inputs.setdefault(name, Source(type="random")).type
        if kind == "custom" and not definition.custom_inputs_entrypoint:
            return f"takes {name} from a custom_inputs_entrypoint, and the definition has none"
        if kind == "random" and tensor.shape is None:
            return f"gives no value for the number {name}"
    try:
        sizes = definition.sizes(workload.axes)
        return next(
            (f"breaks the constraint {text}" for text in definition.relations if not eval(text, {}, sizes)), None
        )
    except ArithmeticError as error:
        return f"has sizes from which the other axes cannot be worked out: {error}"


def _stored(path: str, workloads: Path, where: str) -> str:
    if not (file := next(filter(Path.is_file, (folder / path for folder in workloads.resolve().parents)), None)):
        raise Unscorable(f"{where} takes a tensor from {path}, which is in no folder above it")
    return str(file)
