"""What a few runs of a reference, at a modest size, show about it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kernel_contract.core.calls import run_model, walk
from kernel_contract.core.errors import RandomReference, Unscorable
from kernel_contract.core.held import State, held_tensors
from kernel_contract.core.plan import Traits
from kernel_contract.core.tensors import leaves, same_bits, seed_everything
from kernel_contract.numerics.traits import Survey
from kernel_contract.tasks.weights import is_uniform


@dataclass(frozen=True)
class Study:
    training: bool  # False if it is random in training mode.
    traits: Traits
    operators: frozenset[str]
    output_names: tuple[str, ...]
    input_ranks: tuple[int, ...]
    output_ranks: tuple[int, ...]  # 0 for an output that takes no gradient.
    ragged: bool  # Its outputs' shapes may depend on the values.
    written: tuple[int, ...]  # Among the input tensors, those that it changes.
    shared: tuple[int, ...]  # Among the outputs, those that are views of its inputs or of what it holds.
    state: tuple[str, ...]  # The buffers that it updates.
    remembers: bool  # Its outputs depend on them.
    buffers: frozenset[str]  # Those, and all others that are no constants.
    has_weights: bool


def alike(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    """Atomics inside PyTorch move the last bits; randomness moves far more."""
    return [y.shape for y in first] == [y.shape for y in second] and all(
        same_bits(a, b) or torch.allclose(a.double(), b.double(), 0, _noise_floor(a), equal_nan=True)
        for a, b in zip(first, second, strict=True)
        if a.numel()
    )


def _noise_floor(tensor: torch.Tensor) -> float:
    if not tensor.is_floating_point():
        return 0.0
    scale = float(tensor.double().nan_to_num(0, 0, 0).abs().max())
    return scale * math.sqrt(torch.finfo(tensor.dtype).eps) / 4


def _buffers(model: Any) -> dict[str, torch.Tensor]:
    parameters = dict(model.named_parameters())
    return {name: x.detach().clone() for name, x in held_tensors(model) if name not in parameters and x.numel()}


def _differing(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> list[str]:
    pairs = ((name, x, after[name]) for name, x in before.items() if name in after)
    return [name for name, x, y in pairs if (x.shape, x.dtype) == (y.shape, y.dtype) and not same_bits(x, y.to(x))]


def _output_name(path: str) -> str:
    return f"output {path[1:-1] if path.count('[') == 1 else path}" if path else "the output"


def study(build: Callable[[int], Any], draw: Callable[[], list[Any]]) -> Study:
    """`build` makes the model under a seed, and `draw` the task's own inputs."""
    model = build(0)
    at_start, stored = _buffers(model), model.state_dict().keys()

    start = State(model, at_start.keys() & stored)

    def run(seed: int, *, afresh: bool = True) -> list[torch.Tensor]:
        if afresh:
            start.rewind()
        inputs = draw()
        seed_everything(seed)
        return [y.clone() for y in run_model(model, inputs).outputs]

    training = alike(run(1), run(2))
    if not training:
        model.eval()
        if not alike(run(1), run(2)):
            raise RandomReference(
                "the problem's reference gives different results for the same inputs, even in eval mode"
            )
    start.rewind()
    arguments, before = draw(), _buffers(model) if not training else at_start
    inputs = leaves(arguments)
    versions = [tensor._version for tensor in inputs]
    with torch.no_grad(), Survey() as survey:
        outputs = {path: y for path, y in walk(model(*arguments)) if isinstance(y, torch.Tensor)}
    written = tuple(place for place, x in enumerate(inputs) if x._version != versions[place])
    if not outputs and not written:
        raise Unscorable("the problem's reference returns no tensor, and changes none")
    if any(tensor.is_complex() for tensor in (*inputs, *outputs.values())):
        raise Unscorable("the problem has complex inputs or outputs, which are not supported")
    borrowed = {x.untyped_storage().data_ptr() for x in (*inputs, *dict(held_tensors(model)).values()) if x.numel()}
    state = tuple(name for name in _differing(before, _buffers(model)) if name in stored)
    # A table that is the same under every seed is a constant, which a kernel may compute by itself.
    placeholders = [name for name, x in at_start.items() if name in stored and x.numel() > 1 and is_uniform(x)]
    tables = at_start.keys() - {*placeholders, *state} - {name for name in at_start if "num_batches" in name}
    drawn = _differing(at_start, _buffers(build(1))) if tables else []
    buffers = frozenset((*state, *placeholders, *drawn))
    remembers = bool(state) and not all(map(same_bits, run(1, afresh=False), run(1)))
    return Study(
        training=training,
        traits=survey.traits,
        operators=survey.names,
        output_names=tuple(map(_output_name, outputs)),
        input_ranks=tuple(x.dim() for x in inputs),
        output_ranks=tuple(y.dim() * y.is_floating_point() for y in outputs.values()),
        ragged=survey.ragged,
        written=written,
        shared=tuple(place for place, y in enumerate(outputs.values()) if y.untyped_storage().data_ptr() in borrowed),
        state=state,
        remembers=remembers,
        buffers=buffers,
        has_weights=bool(buffers) or any(True for _ in model.parameters()),
    )
