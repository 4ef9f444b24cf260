"""What the judge and the runner must do alike: compare bits, name a model's tensors, seed it and call it."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import _engine_run_backward
from torch.utils._pytree import tree_leaves, tree_map_only

# Fills fresh memory, 16 bits at a time: a NaN in every float format, and one that arithmetic never produces.
POISON = 0x7FFD

_CHUNK = 1 << 26
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(bits(first), bits(second))


def all_same_bits(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """With one wait for the GPU, since beside other contexts each wait takes a round of time slices."""
    differences = []
    for first, second in pairs:
        if first.is_cuda and first.shape == second.shape:
            differences.append((bits(first) != bits(second)).any())
        elif not same_bits(first, second):
            return False
    return not (differences and torch.stack(differences).any())


def digest(tensor: torch.Tensor) -> int:
    """A checksum of the elements' bits and positions, whatever the shape. It tells accidents apart, no more."""
    total = 0
    for chunk in bits(tensor).reshape(-1).split(_CHUNK):
        weights = torch.arange(1, 2 * len(chunk), 2, device=chunk.device)
        total = (total * 1_000_003 + int(weights.mul_(weights).add_(0x9E3779B8).mul_(chunk).sum())) % 2**62
    return total


def held_tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A model's floating-point parameters, buffers and plain tensor attributes, each once."""
    seen = set()
    for prefix, module in model.named_modules():
        attributes = {**module._parameters, **module._buffers}
        for name, value in vars(module).items():
            if isinstance(value, list | tuple):
                attributes.update({f"{name}.{index}": item for index, item in enumerate(value)})
            else:
                attributes[name] = value
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point() and id(value) not in seen:
                seen.add(id(value))
                yield f"{prefix}.{name}".lstrip("."), value


def leaves(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def run_model(
    model: Any, inputs: list[Any], cotangents: list[torch.Tensor | None], parameters: list[str]
) -> list[torch.Tensor]:
    """The outputs. With cotangents, the gradients of the floating-point inputs and named parameters follow them."""
    if not cotangents:
        with torch.no_grad():
            return leaves(model(*inputs))
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs)
    held = dict(held_tensors(model))
    sources = [tensor for tensor in leaves(inputs) if tensor.requires_grad] + [held[name] for name in parameters]
    with torch.enable_grad():
        outputs = leaves(model(*inputs))
    if len(outputs) != len(cotangents):
        return outputs
    pairs = [(y, dy.to(y.dtype)) for y, dy in zip(outputs, cotangents, strict=True) if dy is not None]
    if not all(y.requires_grad for y, _ in pairs):
        raise RuntimeError("an output has no gradient function; wrap the kernels in a torch.autograd.Function")
    # torch.autograd.grad would switch function modes off, and the CPU path needs its own during the backward.
    gradients = _engine_run_backward(
        *zip(*pairs, strict=True), False, False, tuple(sources), allow_unreachable=True, accumulate_grad=False
    )
    filled = [torch.zeros_like(x) if dx is None else dx for x, dx in zip(sources, gradients, strict=True)]
    # A candidate may hold a parameter in another shape.
    first_parameter = len(sources) - len(parameters)
    filled[first_parameter:] = [gradient.reshape(-1) for gradient in filled[first_parameter:]]
    return [tensor.detach() for tensor in outputs + filled]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def set_math_policy(*, tf32_products: bool, tf32_convolutions: bool, repeatable: bool = False) -> None:
    torch.backends.cuda.matmul.allow_tf32 = tf32_products
    torch.backends.cudnn.allow_tf32 = tf32_convolutions
    torch.backends.cudnn.deterministic = repeatable
    torch.backends.cudnn.benchmark = False
