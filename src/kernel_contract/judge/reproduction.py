"""Make a probe's tensors again, for someone who is debugging a failure."""

import io

import torch
from torch.utils._pytree import tree_map_only

from kernel_contract.core.errors import Unscorable
from kernel_contract.core.layouts import lay_out
from kernel_contract.core.probe import Probe
from kernel_contract.judge.oracle import Dropped, Oracle
from kernel_contract.judge.room import Room


def _on_host(x: torch.Tensor) -> torch.Tensor:
    """With its strides and its offset, which may be the point."""
    stored = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().cpu())  # type: ignore[call-overload]
    return stored.as_strided(x.shape, x.stride(), x.storage_offset())


def reproduce(oracle: Oracle, probe: Probe, room: Room) -> bytes:
    room.hold("full")
    try:
        case = oracle.case(probe)
    except Dropped as reason:
        raise Unscorable(f"the probe cannot be made again: {reason}") from None
    inputs, cotangents = lay_out(case.given.inputs, case.given.cotangents, probe.layouts)
    args, kwargs = oracle.task.arguments(probe.shape, oracle.build_seed, probe.scalars)
    found = {
        "schema": 1,
        "inputs": inputs,
        "earlier_inputs": lay_out(oracle.earlier(probe, case), [], probe.layouts)[0] if probe.earlier else None,
        "output_gradients": cotangents,
        "constructor": {"args": args, "kwargs": kwargs},
        "parameters": case.reference.weights.values(probe.parameters),
        "expected": {case.label(place): y for place, y in enumerate(case.expected)},
    }
    torch.save(tree_map_only(torch.Tensor, lambda x: _on_host(x.detach()), found), file := io.BytesIO())
    return file.getvalue()
