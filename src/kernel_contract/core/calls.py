"""Call a model, and collect all that a caller can see. The judge and the runner both do it here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward
from torch.utils._pytree import tree_leaves, tree_map_only

from kernel_contract.core.held import Part, held_tensors
from kernel_contract.core.probe import Backward
from kernel_contract.core.tensors import leaves


@dataclass(frozen=True)
class Script:
    """What a call does besides one forward. Without output gradients there is no backward."""

    backward: Backward = "once"
    evaluating: bool = False
    parameters: tuple[Part, ...] = ()  # Their gradients are wanted. One that the model lacks has a gradient of zero.
    buffers: tuple[Part, ...] = ()  # Their values after the call are wanted.
    borders: int | None = None  # Among the flattened inputs, those of packed sequences, if no other must agree.


@dataclass(frozen=True)
class Results:
    outline: list[str]
    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor] = field(default_factory=list)  # Of the floating-point inputs, then the parameters.
    buffers: list[torch.Tensor] = field(default_factory=list)
    written: list[torch.Tensor] = field(default_factory=list)  # The inputs that the reference changes.

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.outputs + self.gradients + self.buffers + self.written


def walk(result: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `[0]['loss']`. A list is as good as a tuple, and keys may come in any order."""
    if isinstance(result, Mapping):
        for key in sorted(result, key=repr):
            yield from walk(result[key], f"{path}[{key!r}]")
    elif isinstance(result, list | tuple):
        for index, item in enumerate(result):
            yield from walk(item, f"{path}[{index}]")
    else:
        yield path, result


def returned_tensors(result: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in walk(result) if isinstance(leaf, torch.Tensor)]


def _outline(result: Any) -> list[str]:
    """A tensor is its path. Anything else has its value after ` = `, unless rounding could change that."""

    def shown(leaf: Any) -> str:
        return repr(leaf)[:100] if isinstance(leaf, int | str | None) else type(leaf).__name__

    return [path if isinstance(leaf, torch.Tensor) else f"{path} = {shown(leaf)}" for path, leaf in walk(result)]


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])
        for module, training in modes:  # Some were frozen by their constructor.
            module.training = training


def run_model(
    model: Any, inputs: list[Any], cotangents: Sequence[torch.Tensor | None] = (), script: Script | None = None
) -> Results:
    script = script or Script()
    with _in_eval_mode(model) if script.evaluating else nullcontext():
        if cotangents:
            result, gradients = _with_backward(model, inputs, cotangents, script)
        else:
            with torch.no_grad():
                result, gradients = model(*inputs), []
    held = dict(held_tensors(model)) if script.buffers else {}
    buffers = [part.read(held[part.name].detach()).clone() for part in script.buffers]
    return Results(_outline(result), [y.detach() for y in returned_tensors(result)], gradients, buffers)


def _with_backward(
    model: Any, inputs: list[Any], cotangents: Sequence[torch.Tensor | None], script: Script
) -> tuple[Any, list[torch.Tensor]]:
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs)
    floats = [x for x in leaves(inputs) if x.requires_grad]
    held = dict(held_tensors(model)) if script.parameters else {}
    holders = [held.get(part.name) for part in script.parameters]
    if script.backward == "partial" and len(floats) + len(holders) > 1 and floats:
        floats[0].requires_grad_(False)
    with torch.enable_grad():
        result = model(*inputs)
        if script.backward == "interleaved":
            model(*_unlike(inputs, script.borders))
    outputs = returned_tensors(result)
    if len(outputs) != len(cotangents):
        return result, []
    given = zip(outputs, cotangents, strict=True)
    pairs = [(y, dy.to(y.dtype)) for y, dy in given if dy is not None and y.requires_grad and y.shape == dy.shape]
    if not pairs:
        raise RuntimeError("no output has a gradient function; wrap the kernels in a torch.autograd.Function")
    sources = tuple({id(x): x for x in floats + holders if x is not None and x.requires_grad}.values())
    for keep_graph in (True, False) if script.backward == "twice" else (False,):
        # torch.autograd.grad would switch function modes off, and the CPU path needs its own during the backward.
        found = _engine_run_backward(
            *zip(*pairs, strict=True), keep_graph, False, sources, allow_unreachable=True, accumulate_grad=False
        )
    by_source = {id(x): dx.detach() for x, dx in zip(sources, found, strict=True) if dx is not None}
    gradients = [by_source[id(x)] if id(x) in by_source else torch.zeros_like(x) for x in floats]
    for part, holder in zip(script.parameters, holders, strict=True):
        if id(holder) in by_source:
            gradients.append(part.read(by_source[id(holder)]))
        else:
            gradients.append((pairs[0][0] if holder is None else holder).detach().new_zeros(part.shape))
    return result, gradients


def _in_reverse(borders: torch.Tensor) -> torch.Tensor:
    """The same sequences, last first. A leading 0 stays."""
    mirrored = borders[-1] - borders.flip(0)
    mirrored = mirrored.where(borders[0] == 0, torch.cat([mirrored[1:], borders[-1:]]))
    return mirrored.where((borders.diff() >= 0).all(), borders)


def _unlike(inputs: list[Any], borders: int | None) -> list[Any]:
    """Other values from the same ranges, with other totals.

    Integers may refer to one another, so their rows are reversed only all together. Other sorted ones than
    `borders` stay.
    """
    integers = [x for x in leaves(inputs) if x.dim() and not x.is_floating_point() and x.dtype != torch.bool]
    alike = len({len(x) for x in integers}) == 1 and all(len(x) > 2 for x in integers)
    steps = [x.long().diff() for x in integers if x.dim() == 1 and alike]
    are_sorted = [(step >= 0).all() & (step != 1).any() for step in steps]
    packed = None if borders is None else tree_leaves(inputs)[borders]

    def changed(x: torch.Tensor) -> torch.Tensor:
        if x is packed and len(x):
            return _in_reverse(x)
        if x.is_floating_point() or x.dtype == torch.bool:
            flat = x.detach().reshape(-1).flip(0)
            flat[: len(flat) // 2] = flat[-1:].clone()
            return flat.view(x.shape).requires_grad_(x.requires_grad)
        other = x.flip(0) if alike and x.dim() else x
        for is_sorted in are_sorted:
            other = x.where(is_sorted, other)
        return other

    return list(tree_map_only(torch.Tensor, changed, inputs))
