"""Can a task be judged soundly? Its reference must pass, and no answer that skips its work may."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe, Shape
from kernel_contract.core.task_report import Finding, FindingKind
from kernel_contract.core.tensors import leaves, same_bits
from kernel_contract.gates.computation import InputVariation
from kernel_contract.judge.against_itself import AgainstItself
from kernel_contract.judge.case import Case
from kernel_contract.judge.oracle import Dropped, Oracle
from kernel_contract.judge.room import Room
from kernel_contract.judge.session import Session
from kernel_contract.tasks.task import GPU_BATTERY

_OTHER_TRIAL = 7
_SHRINKS = 4  # Times fewer results than values, in a task that reduces.


def examine(
    session: Session, oracle: Oracle, room: Room, between_probes: Callable[[], None]
) -> tuple[list[Finding], list[Finding]]:
    """Its faults and warnings. The session holds the reference, in a candidate's place."""
    own = AgainstItself(session, oracle, room, between_probes)
    if faults := own.faults():
        return faults, []
    session.close()
    room.hold("full")
    shortcuts = Shortcuts(oracle, own.plan, between_probes)
    shortcuts.search()
    return shortcuts.faults, own.warnings + shortcuts.warnings


@dataclass(frozen=True)
class Shortcut:
    kind: FindingKind
    what: str
    guess: Callable[[Case], list[torch.Tensor] | None]  # None if it has no outputs of the right shapes.

    def passes(self, case: Case, *, quickly: bool) -> bool:
        outputs = self.guess(case)
        return not (outputs is None or (quickly and case.far_from(outputs)) or case.compare(outputs))

    def passes_allclose(self, case: Case) -> bool:
        return (outputs := self.guess(case)) is not None and case.allclose(outputs)

    def finding(self, result: str) -> Finding:
        return Finding(kind=self.kind, detail=f"{self.what} {result}")


def _zeros(case: Case) -> list[torch.Tensor]:
    return [torch.zeros_like(y) for y in case.expected]


def _identity(index: int, case: Case) -> list[torch.Tensor] | None:
    x = leaves(case.given.inputs)[index]
    if any(x.numel() != y.numel() for y in case.expected):
        return None
    return [x.reshape(y.shape).to(y.dtype) for y in case.expected]


class Shortcuts:
    def __init__(self, oracle: Oracle, plan: Plan, between_probes: Callable[[], None]) -> None:
        self._oracle, self._plan, self._between_probes = oracle, plan, between_probes
        self.faults: list[Finding] = []
        self.warnings: list[Finding] = []
        self._kept: dict[Probe, Case] = {}
        self._fixed = Shortcut("constant", "returning one fixed result, whatever the inputs,", self._constant)

    def search(self) -> None:
        plan, names = self._plan, self._oracle.task.names.inputs
        ordinary = [*self._ordinary(plan.battery), Probe(plan.full, "own"), Probe(plan.full, "signed")]
        every_kind = [probe for probe in InputVariation().probes(plan) if probe.shape == plan.battery]
        fixed = [Shortcut("zeros", "returning zeros", _zeros), self._fixed]
        tried = [
            *fixed,
            *(
                Shortcut("identity", f"returning {name} unchanged", partial(_identity, i))
                for i, name in enumerate(names)
            ),
            *(Shortcut("unused_input", f"ignoring {names[i]}", partial(self._ignoring, i)) for i in self._drawn()),
        ]
        passing = self._passing(tried, ordinary)
        if decisive := next((shortcut for shortcut in fixed if shortcut in passing), None):  # All else follows from it.
            tried, passing = tried[: tried.index(decisive) + 1], [decisive]
        always, own = self._passing(passing, every_kind), self._oracle.case(Probe(plan.full, "own"))
        self._kept = {own.probe: self._other(own)}  # No oracle runs from here on, so there is room for it.
        for shortcut in tried:
            self._between_probes()
            if shortcut in passing:
                where = "every kind of input" if shortcut in always else "ordinary values"
                findings = self.faults if shortcut in (decisive, *always) else self.warnings
                findings.append(shortcut.finding(f"is within tolerance on {where}"))
            elif shortcut.passes_allclose(own):
                self.warnings.append(shortcut.finding("passes allclose on the task's own inputs"))
        self._kept.clear()
        if not decisive:
            self._search_longer_reductions()

    def _drawn(self) -> list[int]:
        """An input that is the same in every draw, such as a range of positions, cannot be told from a constant."""
        if len(self._oracle.task.names.inputs) < 2:
            return []
        case = self._oracle.case(Probe(self._plan.battery, "own"))
        pairs = zip(leaves(case.given.inputs), leaves(self._other(case).given.inputs), strict=True)
        return [i for i, (x, other) in enumerate(pairs) if x.shape == other.shape and not same_bits(x, other)]

    def _ordinary(self, shape: Shape) -> list[Probe]:
        # A mean loss hardly moves from draw to draw, but its gradient does.
        gradients = [Probe(shape, "own", backward="once")] * self._plan.backward
        return [Probe(shape, "own"), Probe(shape, "signed"), *gradients]

    def _search_longer_reductions(self) -> None:
        """A mean over 64 values moves from draw to draw, and one over thousands may not. A GPU would see that."""
        task = self._oracle.task
        if task.on_gpu or not self._plan.full:
            return
        reduced = self._oracle.case(Probe(self._plan.battery, "own"))
        if _SHRINKS * sum(y.numel() for y in reduced.expected) > task.shapes.largest(reduced.probe.shape):
            return
        shape = task.shapes.within(GPU_BATTERY)
        probes = self._ordinary(shape)[::-1]  # Gradients settle it soonest.
        if (task.shapes.elements(shape) or 0) <= GPU_BATTERY and self._passing([self._fixed], probes, quickly=True):
            self.faults.append(
                self._fixed.finding("is within tolerance on ordinary values, at the sizes that a GPU checks")
            )

    def _passing(self, shortcuts: list[Shortcut], probes: list[Probe], *, quickly: bool = False) -> list[Shortcut]:
        """Probe by probe, since a large case is not cached, and its tolerance takes a dozen runs."""
        for probe in probes:
            if not shortcuts:
                break
            self._between_probes()
            with suppress(Dropped):
                case = self._oracle.case(probe)
                shortcuts = [shortcut for shortcut in shortcuts if shortcut.passes(case, quickly=quickly)]
                del case  # Before the next is drawn.
        return shortcuts

    def _other(self, case: Case) -> Case:
        """The same model and shape, on another draw of the task's own inputs."""
        return self._kept.get(case.probe) or self._oracle.draw(case.probe.but(values="own", trial=_OTHER_TRIAL))

    def _constant(self, case: Case) -> list[torch.Tensor] | None:
        return _if_alike(case.reference.run(self._other(case).given), case)

    def _ignoring(self, index: int, case: Case) -> list[torch.Tensor] | None:
        flat, structure = tree_flatten(case.given.inputs)
        place = [i for i, x in enumerate(flat) if isinstance(x, torch.Tensor)][index]
        flat[place] = leaves(self._other(case).given.inputs)[index]
        return _if_alike(case.reference.run(replace(case.given, inputs=tree_unflatten(flat, structure))), case)


def _if_alike(outputs: list[torch.Tensor], case: Case) -> list[torch.Tensor] | None:
    return outputs if [y.shape for y in outputs] == [y.shape for y in case.expected] else None
