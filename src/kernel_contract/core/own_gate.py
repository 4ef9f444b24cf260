"""A gate of one's own, and the choice among the twelve."""

import inspect
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle
from pydantic import Field

from kernel_contract.core import own_code
from kernel_contract.core.errors import BadOption, describe
from kernel_contract.core.verdict import GATE_TITLES, KernelUsage, Record

if TYPE_CHECKING:
    from torch import Tensor


class Trial(Protocol):
    """A gate's hold on one candidate. If a call of it crashes or returns another structure, the gate fails."""

    source: str
    kernels: list[KernelUsage]  # Those that it ran at the task's shape.

    def inputs(self) -> list[Any]:
        """New inputs of the task's, at a reduced size. They are the gate's to change."""

    def outputs(self, *inputs: Any) -> "list[Tensor]":
        """The tensors that the candidate returns."""

    def mismatch(self, *inputs: Any) -> str | None:
        """How its result differs from the reference's, beyond the derived tolerance."""


class Gate:
    """Subclass it, and pass that in a Verifier's `extra_gates`. It runs in the judge, once the values are right."""

    name: str
    term: str  # What the prompt adds to the contract.
    advice = ""

    def check(self, trial: Trial) -> str | None:
        """Why the candidate fails, which the policy reads, or None."""
        raise NotImplementedError


class PackedGate(Record):
    """For the way to a judge."""

    name: str
    term: str
    digest: str
    pickled: bytes = Field(exclude=True, repr=False)


def pack(gates: Iterable[Any]) -> tuple[PackedGate, ...]:
    packed = tuple(map(_pack, [gates] if isinstance(gates, str | Gate | type) else gates))
    names = [*GATE_TITLES, *(gate.name for gate in packed)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise BadOption(f"two gates are named {repeated[0]}")
    return packed


def _pack(given: Any) -> PackedGate:
    found, digest = own_code.resolve(given, "a gate")
    gate = found() if inspect.isclass(found) and issubclass(found, Gate) else found
    if not isinstance(gate, Gate) or type(gate).check is Gate.check:
        raise BadOption(f"{given} must be a subclass of kernel_contract.Gate with a method named check")
    name, term = getattr(gate, "name", None), getattr(gate, "term", None)
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]{1,40}", name) and isinstance(term, str) and term):
        raise BadOption(f"{type(gate).__name__} needs a name of letters, digits and dashes, and a term for the prompt")
    try:
        return PackedGate(name=name, term=term, digest=digest, pickled=cloudpickle.dumps(gate))
    except Exception as error:
        raise BadOption(f"the gate {name} cannot be sent to a judge: {describe(error, 200)}") from None


def subset(names: Iterable[str] | None) -> tuple[str, ...] | None:
    """In the gates' own order. Text is a list with commas."""
    if names is None:
        return None
    wanted = {name.strip().upper() for name in (names.split(",") if isinstance(names, str) else names)} - {""}
    if unknown := sorted(wanted - GATE_TITLES.keys()):
        raise BadOption(f"unknown gates {unknown}; the gates are {', '.join(GATE_TITLES)}")
    return tuple(name for name in GATE_TITLES if name in wanted)
