"""A task's reference, judged in a candidate's place.

It has no sloppier path for a large shape, so it meets the gates at the reduced size, and each size that is timed once.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from kernel_contract.core.errors import Unscorable
from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe
from kernel_contract.core.task_report import Finding, FindingKind
from kernel_contract.core.verdict import GATE_TITLES
from kernel_contract.judge.crashes import Cheat, Crash, OutOfTime
from kernel_contract.judge.gating import Gating
from kernel_contract.judge.observer import Observer
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.planning import plan_for_task
from kernel_contract.judge.room import Room
from kernel_contract.judge.session import Session


def _at_listed(kind: FindingKind, seen: Observation, what: str) -> Finding:
    cause = seen.dropped or seen.crash or (seen.mismatch and seen.mismatch.sentence)
    return Finding(kind=kind, detail=f"at the listed shape {dict(seen.probe.shape)}, {what}: {cause}")


def _fault(detail: str) -> Finding:
    return Finding(kind="reference", detail=detail)


class AgainstItself:
    plan: Plan

    def __init__(self, session: Session, oracle: Oracle, room: Room, between_probes: Callable[[], None]) -> None:
        """The session holds the reference."""
        self._session, self._oracle, self._room, self._task = session, oracle, room, oracle.task
        self._observer = Observer(session, oracle, room, between_probes, may_visit_host=True)
        self._gating = Gating(self._observer, self._task.names, GATE_TITLES, paper=self._task.profile == "paper")
        self.warnings: list[Finding] = []
        session.allowance.be_patient(0)  # The judge has run the same code first, so it is no hang.

    def faults(self) -> list[Finding]:
        """Those of the first step that finds any. Raises if the GPU has no room for the oracle at full size."""
        try:
            for step in (self._build, self._call_at_full_size, self._call_at_listed_shapes, self._run_gates):
                if found := list(step()):
                    return found
        except Cheat as cheat:
            return [_fault(str(cheat))]
        except OutOfTime:
            return [_fault("its calls together take longer than the deadline allows")]
        return []

    def _build(self) -> Iterator[Finding]:
        def get_ahead() -> None:
            task = self._task
            self._oracle.build_ahead()
            if task.on_gpu:  # A reference that loops takes seconds to follow on meta tensors.
                with suppress(Exception), task.off_device():
                    task.plan((), task.battery)
                    list(map(task.shapes.elements, task.declared))

        try:
            self._session.build_ahead(meanwhile=get_ahead)
        except Crash as crash:
            yield _fault(f"the code does not load: {crash}")

    def _call_at_full_size(self) -> Iterator[Finding]:
        self._room.hold("full", self._session.release)
        own = self._observer.observe(Probe(full := self._task.full_shape(), "own", default_flags=True))
        if own.dropped:
            raise Unscorable(f"the problem's own inputs cannot be judged: {own.dropped}")
        self._session.has_run = True
        if own.failed:
            yield _fault(f"on the task's own inputs, {own.crash or (own.mismatch and own.mismatch.sentence)}")
            return
        if fault := self._oracle.misdeclared_at.get(full):
            yield Finding(kind="broken", detail=fault)
            return
        # A result with the reference's own bits needs no oracle, and nearly any kernel's does.
        self._oracle.case(own.probe).rehearse()
        if (seen := self._observer.observe(Probe(full, repeats=3))).failed:
            yield _fault(f"on signed values, {seen.crash or (seen.mismatch and seen.mismatch.sentence)}")
        self.plan = plan_for_task(self._observer, self._oracle, own, notes=[])

    def _call_at_listed_shapes(self) -> Iterator[Finding]:
        for shape in self._task.declared:
            if shape not in self.plan.declared and self._task.shapes.elements(shape) is None:
                detail = f"at the listed shape {dict(shape)}, nothing is judged: the reference refuses its sizes"
                self.warnings.append(Finding(kind="broken", detail=detail))
        for shape in self.plan.declared:
            if (seen := self._observer.observe(Probe(shape, "own"))).failed:
                yield _at_listed("reference", seen, "the reference fails against itself")
            elif seen.dropped:
                self.warnings.append(_at_listed("broken", seen, "nothing is judged"))
            elif fault := self._oracle.misdeclared_at.get(shape):
                yield Finding(kind="broken", detail=f"at the listed shape {dict(shape)}, {fault}")

    def _run_gates(self) -> Iterator[Finding]:
        if self.plan.battery == self._task.modest:
            self._room.hold("reduced", self._session.release)
        self._gating.run(replace(self.plan, full=self.plan.battery, declared=()), thorough=True)
        for name in self._gating.failed:
            yield _fault(f"against itself, the reference fails {name}: {self._gating.results[name].reason}")
