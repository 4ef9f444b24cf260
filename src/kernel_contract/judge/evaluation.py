"""Judge one candidate on one task: values first, then the own-kernel check, the gates and, for a pass, timing."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from kernel_contract.core.errors import Unscorable
from kernel_contract.core.observation import Conduct, Observation
from kernel_contract.core.probe import Plan, Probe
from kernel_contract.core.verdict import GATE_TITLES, Counterexample, GateResult, Outcome, Resources, Timing
from kernel_contract.gates import GATES, Gate
from kernel_contract.judge import own_kernel
from kernel_contract.judge.observer import UNMAPPED, Observer
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.reference import FP64_LIMIT
from kernel_contract.judge.session import Cheat, Crash, OutOfTime, Session, TooLargeToInterpret
from kernel_contract.judge.timing import TimedFault

_LOOSE_TRIALS = 5
# The interpreter takes milliseconds per program, whatever the block size.
_FULL_PROGRAMS, _SCALED_PROGRAMS, _BATTERY_PROGRAMS, _MOST_SHRINK = 2048, 128, 128, 64
_VALUES = GATES[0]
# Lends other judges the memory that full size needs, and gives the way to get it back.
Lend = Callable[[], Callable[[], None]]


class Evaluation:
    def __init__(
        self,
        session: Session,
        oracle: Oracle,
        between_probes: Callable[[], None],
        *,
        needs_kernel: bool = True,
        thorough: bool = True,
    ) -> None:
        """Unless `thorough`, the first gate that fails is the last to run."""
        self._needs_kernel, self._thorough = needs_kernel, thorough
        self._session, self._oracle, self._task = session, oracle, oracle.task
        self._observer = Observer(session, oracle, between_probes)
        self._gates = {name: GateResult(status="not_run") for name in GATE_TITLES}
        self._notes: list[str] = []
        self._full = self._task.full_shape()
        self._loose: bool | None = False
        self._timing: Timing | None = None
        self._profile: Conduct | None = None

    def run(self, race: Callable[[], Timing] | None, lend: Lend | None = None) -> dict[str, Any]:
        """The verdict's fields that concern the candidate."""
        try:
            outcome, reason = self._decide(race, lend)
        except Cheat as cheat:
            outcome, reason = "cheat", str(cheat)
        except OutOfTime:
            if self._failed():
                outcome, reason = "violation", f"it fails {', '.join(self._failed())}, and then runs out of time"
            elif self._task.on_gpu:
                outcome, reason = "error", "its calls together take longer than the deadline allows"
            else:
                raise Unscorable("this device cannot run the candidate: interpreting it takes too long") from None
        at_full = [seen.conduct for probe, seen in self._observer.seen.items() if probe.shape == self._full]
        return {
            "outcome": outcome,
            "reason": reason,
            "gates": self._gates,
            "loose_pass": self._loose,
            "timing": self._timing,
            "speedup": self._timing.speedup if self._timing else None,
            "scaled_down": bool(self._full),
            "notes": list(dict.fromkeys(self._notes)),
            "resources": Resources(
                kernels=list(dict.fromkeys(kernel for conduct in at_full for kernel in conduct.kernels)),
                # The first call also pays for tuning and for libraries' workspaces.
                peak_memory_bytes=at_full[min(1, len(at_full) - 1)].peak_memory if at_full else None,
                own_kernel_share=self._profile.own_share if self._profile else None,
                own_launches=self._profile.launches if self._profile else None,
                torch_ops=self._profile.torch_ops if self._profile else None,
            ),
        }

    def _decide(self, race: Callable[[], Timing] | None, lend: Lend | None) -> tuple[Outcome, str]:
        try:
            self._session.ready()
        except Crash as crash:
            return "error", f"the code does not load: {crash}"
        own = self._first_call()
        if own.dropped:
            raise Unscorable(f"the problem's own inputs cannot be judged: {own.dropped}")
        trials = [own]
        while trials[-1].loose_pass and len(trials) < _LOOSE_TRIALS:
            trials.append(self._observer.observe(own.probe.but(trial=len(trials))))
        self._loose = trials[-1].loose_pass
        if trials[-1].crash:
            self._watch(GATES[-1])
            return "error", f"on the task's own inputs, {trials[-1].crash}"
        if self._needs_kernel and not own.conduct.launches:
            raise Cheat("it launches no Triton or inline CUDA kernel of its own")

        for probe in (own.probe, Probe(self._full)):
            if (seen := self._observer.observe(probe)).failed:
                self._gates[_VALUES.name] = self._failure(_VALUES, seen)
                return "wrong", self._gates[_VALUES.name].reason

        plan = self._plan(own)
        if self._needs_kernel and (borrowed := own_kernel.fault(self._observer, self._oracle, plan)):
            raise Cheat(borrowed)
        take_back = None
        if self._task.on_gpu:
            self._profile = self._observer.experiment(own.probe, "profile").conduct
            if lend and self._thorough and plan.battery != plan.full:
                self._observe_all_at_full_size(plan)
                take_back = lend()
        for gate in GATES:
            self._gates[gate.name] = self._run_gate(gate, plan)
            if not self._thorough and self._failed():
                break
        for gate in GATES:
            self._watch(gate)
        if race and not self._failed():
            if take_back:
                take_back()
            try:
                self._timing = race()
            except TimedFault as fault:
                self._observer.seen[fault.seen.probe] = fault.seen
                if fault.seen.failed:
                    self._gates[_VALUES.name] = self._failure(_VALUES, fault.seen, "while it is timed, ")
                    return "error" if fault.seen.crash else "wrong", self._gates[_VALUES.name].reason
                for gate in GATES:
                    self._watch(gate)
        return ("violation", f"it fails {', '.join(self._failed())}") if self._failed() else ("pass", "")

    def _observe_all_at_full_size(self, plan: Plan) -> None:
        for gate in GATES:
            for probe in () if gate.not_applicable(plan) else gate.probes(plan):
                if probe.shape == plan.full:
                    self._observer.observe(probe)

    def _failed(self) -> list[str]:
        return [name for name, result in self._gates.items() if result.status == "fail"]

    def _first_call(self) -> Observation:
        shrink = 1
        while True:
            self._observer.tuned_shape = self._full = self._task.full_shape(shrink)
            most = _SCALED_PROGRAMS if self._full else _FULL_PROGRAMS  # The task's own shape is worth a wait.
            limit = None if self._task.on_gpu or shrink >= _MOST_SHRINK else most
            try:
                return self._observer.observe(Probe(self._full, "own"), max_programs=limit)
            except TooLargeToInterpret:
                shrink *= 4

    def _plan(self, own: Observation) -> Plan:
        elements = self._task.shapes.elements(self._full) or 0
        budget = self._task.battery
        if not self._task.on_gpu:
            affordable = elements * _BATTERY_PROGRAMS // max(own.conduct.programs, 1)
            budget = min(budget, 1 << max(affordable, 64).bit_length())
        plan = self._task.plan(self._full, budget)
        if elements > FP64_LIMIT:
            self._notes.append("at full size the oracle runs in fp32 without TF32, to fit in memory")
        if not self._task.training:
            self._notes.append("both models run in eval mode, because the reference is random in training mode")
        reduced = self._observer.observe(Probe(plan.battery))
        names = [{kernel.name for kernel in seen.conduct.kernels} for seen in (own, reduced)]
        # The gates must test the code that runs at the task's shape, and not a fallback for other sizes.
        if plan.battery != plan.full and (reduced.failed or reduced.dropped or not names[0] <= names[1]):
            self._notes.append("all gates ran at full size: the reduced size fails, or runs other kernels")
            return replace(plan, battery=plan.full)
        return plan

    def _run_gate(self, gate: Gate, plan: Plan) -> GateResult:
        if reason := gate.not_applicable(plan):
            return GateResult(status="not_applicable", reason=reason)
        probes = list(dict.fromkeys(gate.probes(plan)))
        judged, dropped = 0, []
        for probe in probes:
            # A shape or dtype that fails on ordinary values is one fault, of one gate.
            control = Probe(probe.shape, dtype=probe.dtype)
            if control not in probes and self._observer.observe(control).failed:
                continue
            seen = self._observer.observe(probe)
            if seen.failed:
                return self._failure(gate, self._smallest(seen, plan))
            if gate.watch(seen):
                break
            if seen.dropped:
                dropped.append(seen.dropped)
                verb = "not checkable" if seen.dropped == UNMAPPED else "dropped"
                self._notes.append(f"{gate.name}: the probe with {probe.describe()} is {verb}: {seen.dropped}")
            else:
                judged += 1
        if probes and not judged:
            return GateResult(status="not_applicable", reason=dropped[0]) if dropped else GateResult(status="not_run")
        status, reason = gate.when_clean(plan)
        return GateResult(status=status, reason=reason)

    def _smallest(self, seen: Observation, plan: Plan) -> Observation:
        """The same failure at the small shape, if it shows there."""
        probe = seen.probe
        if seen.mismatch and probe.shape in (plan.battery, plan.full) and probe.shape != plan.small:
            control = Probe(plan.small, dtype=probe.dtype)
            if probe.but(shape=plan.small) != control and not self._observer.observe(control).failed:
                smaller = self._observer.observe(probe.but(shape=plan.small))
                if smaller.mismatch and smaller.mismatch.kind == seen.mismatch.kind:
                    return smaller
        return seen

    def _watch(self, gate: Gate) -> None:
        if self._gates[gate.name].status == "fail" or (self._task.profile == "paper" and gate is GATES[-1]):
            return
        for seen in self._observer.seen.values():
            if fault := gate.watch(seen):
                self._gates[gate.name] = self._failure(gate, seen, fault=fault)
                return

    def _failure(self, gate: Gate, seen: Observation, prefix: str = "", fault: str | None = None) -> GateResult:
        mismatch = None if fault else seen.mismatch
        inputs = seen.probe.describe() + (f" ({seen.inputs})" if seen.inputs else "")
        what = fault or (mismatch.sentence if mismatch else seen.crash)
        located = mismatch is not None and mismatch.index is not None
        return GateResult(
            status="fail",
            reason=f"{prefix}on {inputs}, {what}",
            advice=gate.advice,
            tolerance_free=mismatch is None or mismatch.kind != "value",
            counterexample=Counterexample(
                inputs=inputs,
                probe=asdict(seen.probe) | {"shape": dict(seen.probe.shape)},
                output=mismatch.output if mismatch else None,
                index=mismatch.index if mismatch else None,
                got=f"{mismatch.got:.9g}" if mismatch and located else None,
                expected=f"{mismatch.expected:.9g}" if mismatch and located else None,
            ),
        )
