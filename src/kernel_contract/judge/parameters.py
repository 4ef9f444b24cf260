"""Give the reference and the candidate the same random parameters, whatever the candidate calls its own."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from kernel_contract.core.tensors import digest, held_tensors
from kernel_contract.sandbox.protocol import Held

# Tensors of the reference that all get the same new values.
Groups = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Mapping:
    groups: Groups
    sources: dict[str, str]  # For a candidate's tensor, the reference's whose values it takes.
    pairs: dict[str, str]  # For a reference's parameter, the one candidate tensor that is certainly it.
    unexplained: list[str]  # Candidate tensors that may hold something derived from the parameters.


def _is_mask(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1) | tensor.isinf()).all() and (tensor != tensor.flatten()[0]).any())


def match(model: Any, theirs: list[Held]) -> Mapping:
    """Both models are fresh from the same seed, so equal values identify a tensor. Names settle ties."""
    parameters = dict(model.named_parameters())
    ours = {name: tensor for name, tensor in held_tensors(model) if tensor.numel()}
    classes: dict[tuple[int, int], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name, tensor in ours.items():
        classes[tensor.numel(), digest(tensor)][0].append(name)
    for held in theirs:
        classes[held.numel, held.digest][1].append(held.name)

    def may_vary(name: str, mapped: bool) -> bool:
        # A kernel may compute a mask or a table of constants by itself, and hold nothing.
        return name in parameters or "running_" in name or (mapped and not _is_mask(ours[name]))

    groups: list[tuple[str, ...]] = []
    sources, pairs, unexplained = {}, {}, []
    for (numel, _), (names, candidates) in classes.items():
        by_name = set(candidates) <= set(names) or set(names) <= set(candidates)
        if by_name or len(names) == len(candidates) == 1:
            matched = {name: name for name in names if name in candidates} if by_name else {names[0]: candidates[0]}
            groups += [(name,) for name in names if may_vary(name, name in matched)]
            sources.update({theirs: name for name, theirs in matched.items() if may_vary(name, True)})
            pairs.update({name: theirs for name, theirs in matched.items() if name in parameters})
            spare = [name for name in candidates if name not in matched.values()]
        else:
            # Equal tensors under other names cannot be told apart, so they all stay equal.
            if all(may_vary(name, True) for name in names):
                groups.append(tuple(names))
                sources.update(dict.fromkeys(candidates, names[0]))
            spare = candidates if len(candidates) > len(names) else []
        if numel > 1 or any(tensor.numel() == 1 for tensor in parameters.values()):
            unexplained += spare
    return Mapping(tuple(groups), sources, pairs, unexplained)


def randomise(model: Any, groups: Groups) -> None:
    held, parameters = dict(held_tensors(model)), dict(model.named_parameters())
    with torch.no_grad():
        for names in groups:
            old = held[names[0]].flatten()
            if not old.any():
                new = torch.randn_like(old) / 2
            else:
                new = old * (torch.rand_like(old) + 0.5)
                # Gains start at one and can turn negative in training. Variances and scalars keep their sign.
                if len(old) > 1 and bool((old == old[0]).all()) and all(name in parameters for name in names):
                    new *= torch.randn_like(old).sign()
            for name in names:
                held[name].copy_(new.view(held[name].shape))
