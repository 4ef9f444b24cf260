"""Other values for the numbers and flags that a problem passes to its constructor and to `forward`."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_unflatten

from kernel_contract.core.probe import Scalars, Shape
from kernel_contract.core.tensors import leaves
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.sources import call_get_inputs

Number = float | int | bool
_META = torch.device("meta")
_AXIS = re.compile(r"(^|_)(dims?|axis|axes)\d*$")
_SENTINEL = re.compile("ignor|pad.*(id|index)|blank")  # It names one value of an integer input.
_LIMIT = re.compile("min|max|(^|_)(lo|hi)|upper|start|end|^[ab]$")
_MOST_AXES, _MAX_SCALARS = 8, 8
_PLAIN_EFFECT = 1e-4
_GUARD = 1e-3  # No more than this is a guard such as eps, whose effect shows only when it is far larger.


def _bound(problem: Problem, shape: Shape) -> inspect.BoundArguments:
    args, kwargs = problem.arguments(shape)
    return inspect.signature(problem.module(shape).Model).bind(*args, **kwargs)


def _named(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        yield from ((name + keystr(path), leaf) for path, leaf in tree_flatten_with_path(value)[0])


def constructor_arguments(problem: Problem, shape: Shape, scalars: Scalars) -> tuple[list[Any], dict[str, Any]]:
    """They go by position where they can, since a candidate may call them otherwise."""
    if not scalars:
        return problem.arguments(shape)
    bound, changes = _bound(problem, shape), dict(scalars)
    passed = set(bound.arguments)
    bound.apply_defaults()
    for name, value in list(bound.arguments.items()):
        paths, structure = tree_flatten_with_path(value)
        if any(name + keystr(path) in changes for path, _ in paths):
            passed.add(name)
            changed = [changes.get(name + keystr(path), leaf) for path, leaf in paths]
            bound.arguments[name] = tree_unflatten(changed, structure)
    while bound.arguments and next(reversed(bound.arguments)) not in passed:
        bound.arguments.popitem()
    return list(bound.args), bound.kwargs


def _numbers(problem: Problem, shape: Shape, device: torch.device) -> dict[str, Any]:
    """Every scalar argument. An integer counts only if it is passed, on its own."""
    bound = _bound(problem, shape)
    passed = set(bound.arguments)
    bound.apply_defaults()
    found = {name: x for name, x in _named(bound.arguments) if type(x) in (float, bool) or name in passed}
    flat, structure = call_get_inputs(problem, shape, device)
    inputs = tree_unflatten(flat, structure)
    for name, x in zip(problem.input_names(inputs), tree_leaves(inputs), strict=True):
        found[name] = x.item() if isinstance(x, torch.Tensor) and not x.dim() and not x.is_meta else x
    return {name: x for name, x in found.items() if type(x) in (float, bool) or (type(x) is int and "[" not in name)}


def _numbers_if_accepted(problem: Problem, shape: Shape, device: torch.device) -> dict[str, Any] | None:
    for place in (_META, device):
        try:
            return _numbers(problem, shape, place)
        except (torch.OutOfMemoryError, MemoryError):  # That is no refusal.
            raise
        except Exception:
            continue
    return None


def _own_numbers(problem: Problem, shape: Shape, device: torch.device) -> dict[str, Any]:
    """On the device only if a tensor holds one. No memory is reserved for this, and fixed weights may be large."""
    with suppress(Exception):
        if all(x.dim() for x in leaves(call_get_inputs(problem, shape, _META)[0])):
            return _numbers(problem, shape, _META)
    return _numbers(problem, shape, device)


def _options(name: str, value: Number, rank: int) -> tuple[list[Number], list[Number]]:
    """For two settings. Their order and signs stay, equal ones part, and a mild change comes first."""
    if isinstance(value, bool):
        return [not value], []
    if isinstance(value, int) and value and _SENTINEL.search(name):
        return [0], []
    if isinstance(value, int):
        cut: list[Number] = [value // 10] * (value >= 10)
        return ([value + 2, 2 * value, value + 1, *cut], [2 * value, value + 1]) if value >= 0 else ([], [])
    apart = 1 - rank / 8
    if abs(value) <= _GUARD:
        return [(0.1 if value >= 0 else -0.1) * apart], []
    return [0.6 * value * apart, 0.1 * value], [(value + 1) / 2 if 0 < value < 1 else 1.75 * value]


def _under_one(value: Number) -> list[Number]:
    """A scale or an exponent often has another regime there."""
    return [value / (1 + abs(value))] if isinstance(value, float) and _GUARD < abs(value) < math.inf else []


def variable(problem: Problem, sizes: dict[str, int], shape: Shape, device: torch.device) -> dict[str, Number]:
    """The task's own values of the arguments that are neither sizes nor axes."""
    own = _own_numbers(problem, shape, device)
    listed = dict.fromkeys(name for each in problem.contract.shapes for name in each)  # They may shape only a result.
    for name in (*(sizes or listed), *problem.contract.fixed) if own else ():
        doubled = tuple((dict(shape) | {name: 2 * dict(shape).get(name, problem.literals[name]) or 1}).items())
        if (resized := _numbers_if_accepted(problem, doubled, device)) is None:
            own = {key: x for key, x in own.items() if type(x) is not int}  # Any of them may follow that size.
        else:
            own = {key: x for key, x in own.items() if resized.get(key, x) == x}
    return {name: x for name, x in own.items() if not (type(x) is int and x < _MOST_AXES and _AXIS.search(name))}


def _in_domain(problem: Problem, name: str, value: Number) -> bool:
    low, high = problem.contract.domain.get(name, (None, None))
    return (low is None or low <= value) and (high is None or value <= high)


def extremes(problem: Problem, own: dict[str, Number]) -> Iterator[Scalars]:
    """One argument at a time, where kernels keep special paths: at its declared bounds, at 1, and one step on."""
    for name, value in own.items():
        if isinstance(value, bool) or _SENTINEL.search(name):
            continue
        usual = value + 1 if isinstance(value, int) else 1.0
        for option in (*[usual] * (value > _GUARD), *problem.contract.domain.get(name, ())):
            if option is None or not _in_domain(problem, name, option):
                continue
            reachable = option % 1 == 0 and abs(option) <= 4 * abs(value) + 4
            if math.isfinite(option) and option != value and (isinstance(value, float) or reachable):
                least, most = sorted((value, option))
                others = (x for other, x in own.items() if other != name and _LIMIT.search(other))
                if not any(least <= x <= most for x in others):  # A lower limit stays below its upper one.
                    yield ((name, type(value)(option)),)


def settings(problem: Problem, own: dict[str, Number], effect: Callable[[Scalars], float]) -> tuple[Scalars, ...]:
    """At most three settings, each of which changes all that it can.

    `effect` is how far a setting's last change moves the reference's result: 0 if not at all, or if it is refused.
    """
    chosen: list[Scalars] = [(), (), ()]
    # Flags come last, since one may switch off what the others do.
    for name, value in sorted(own.items(), key=lambda item: isinstance(item[1], bool))[:_MAX_SCALARS]:
        rank = [other for other in own if own[other] == value].index(name)
        for which, options in enumerate([*_options(name, value, rank), _under_one(value)]):
            allowed = (x for x in options if x != value and _in_domain(problem, name, x))
            tries = [(*chosen[which], (name, x)) for x in allowed]
            found = (each for least in (_PLAIN_EFFECT, 0) for each in tries if effect(each) > least)
            chosen[which] = next(found, chosen[which])
    if all(abs(own[name]) <= 1 for name, _ in chosen[-1]):
        chosen.pop()
    return tuple(dict.fromkeys(filter(None, chosen)))
