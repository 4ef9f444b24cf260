"""Can a task be judged soundly? Its reference must pass, and no answer that skips its work may."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe, Shape
from kernel_contract.core.task_report import Finding, FindingKind, TaskReport
from kernel_contract.core.tensors import leaves, same_bits
from kernel_contract.core.verdict import Verdict
from kernel_contract.gates.computation import InputVariation
from kernel_contract.judge.case import Case
from kernel_contract.judge.evaluation import Evaluation
from kernel_contract.judge.oracle import Dropped, Oracle
from kernel_contract.judge.room import Room
from kernel_contract.judge.session import Session
from kernel_contract.judge.stages import verdict_of
from kernel_contract.tasks.task import GPU_BATTERY

# Gives outputs for a case, or None if it has none of the right shapes.
Guess = Callable[[Case], list[torch.Tensor] | None]
_OTHER_TRIAL = 7
_SHRINKS = 4  # Times fewer results than values, in a task that reduces.
_CONSTANT = "returning one fixed result, whatever the inputs,"


def examine(
    session: Session, oracle: Oracle, room: Room, between_probes: Callable[[], None], blank: Verdict
) -> TaskReport:
    """The session holds the reference, in a candidate's place."""
    own = verdict_of(evaluation := Evaluation(session, oracle, room, between_probes, needs_kernel=False), blank)
    session.close()
    report = partial(TaskReport, task=own.task, hardware=own.hardware, scaled_down=own.scaled_down)
    if own.outcome != "pass":
        details = [f"against itself, the reference fails {name}: {gate.reason}" for name, gate in own.failures.items()]
        return report(faults=[Finding(kind="reference", detail=detail) for detail in details or [own.reason]])
    if failed := [seen for seen in evaluation.at_listed if seen.failed]:
        return report(faults=[_at_listed("reference", seen, "the reference fails against itself") for seen in failed])
    unjudged = [_at_listed("broken", seen, "nothing is judged") for seen in evaluation.at_listed if seen.dropped]
    room.hold("full")
    at_full = oracle.case(Probe(evaluation.plan.full, "own"))
    if fault := oracle.misdeclared(at_full):
        return report(faults=[Finding(kind="broken", detail=fault)])
    shortcuts = Shortcuts(oracle, evaluation.plan, between_probes)
    shortcuts.search(at_full)
    return report(faults=shortcuts.faults, warnings=unjudged + shortcuts.warnings)


def _at_listed(kind: FindingKind, seen: Observation, what: str) -> Finding:
    cause = seen.dropped or seen.crash or (seen.mismatch and seen.mismatch.sentence)
    return Finding(kind=kind, detail=f"at the listed shape {dict(seen.probe.shape)}, {what}: {cause}")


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

    def search(self, own: Case) -> None:
        """`own` has the task's own inputs, at full size."""
        plan = self._plan
        ordinary = [*self._ordinary(plan.battery), Probe(plan.full, "own"), Probe(plan.full, "signed")]
        names = self._oracle.task.names.inputs
        count = len(names)
        guesses: list[tuple[FindingKind, str, Guess]] = [
            ("zeros", "returning zeros", _zeros),
            ("constant", _CONSTANT, self._constant),
            *(("identity", f"returning {names[i]} unchanged", partial(_identity, i)) for i in range(count)),
        ]
        if count > 1:
            guesses += [("unused_input", f"ignoring {names[i]}", partial(self._ignoring, i)) for i in self._drawn()]
        for kind, what, guess in guesses:
            if not self._passes(guess, ordinary):
                if (outputs := guess(own)) is not None and own.allclose(outputs):
                    self.warnings.append(Finding(kind=kind, detail=f"{what} passes allclose on the task's own inputs"))
                del outputs
                continue
            always = self._passes(guess, [p for p in InputVariation().probes(plan) if p.shape == plan.battery])
            where = "every kind of input" if always else "ordinary values"
            finding = Finding(kind=kind, detail=f"{what} is within tolerance on {where}")
            if kind in ("zeros", "constant"):
                self.faults.append(finding)
                return  # All else follows from it.
            (self.faults if always else self.warnings).append(finding)
        self._search_longer_reductions()

    def _drawn(self) -> list[int]:
        """An input that is the same in every draw, such as a range of positions, cannot be told from a constant."""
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
        if (task.shapes.elements(shape) or 0) <= GPU_BATTERY and self._passes(self._constant, probes, quickly=True):
            detail = f"{_CONSTANT} is within tolerance on ordinary values, at the sizes that a GPU checks"
            self.faults.append(Finding(kind="constant", detail=detail))

    def _passes(self, guess: Guess, probes: list[Probe], *, quickly: bool = False) -> bool:
        for probe in probes:
            self._between_probes()
            with suppress(Dropped):
                case = self._oracle.case(probe)
                if (outputs := guess(case)) is None or (quickly and case.far_from(outputs)) or case.compare(outputs):
                    return False
                del case, outputs  # Before the next is drawn.
        return True

    def _other(self, case: Case) -> Case:
        """The same model and shape, on another draw of the task's own inputs."""
        return self._oracle.draw(case.probe.but(values="own", trial=_OTHER_TRIAL))

    def _constant(self, case: Case) -> list[torch.Tensor] | None:
        return _if_alike(self._other(case).expected, case)

    def _ignoring(self, index: int, case: Case) -> list[torch.Tensor] | None:
        flat, structure = tree_flatten(case.given.inputs)
        place = [i for i, x in enumerate(flat) if isinstance(x, torch.Tensor)][index]
        flat[place] = leaves(self._other(case).given.inputs)[index]
        return _if_alike(case.reference.run(replace(case.given, inputs=tree_unflatten(flat, structure))), case)


def _if_alike(outputs: list[torch.Tensor], case: Case) -> list[torch.Tensor] | None:
    return outputs if [y.shape for y in outputs] == [y.shape for y in case.expected] else None
