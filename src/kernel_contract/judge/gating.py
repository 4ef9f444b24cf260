"""Run every gate's own probes and then the crossed ones, and charge each failure to the gate that it is about."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Names, Probe, Shape
from kernel_contract.core.verdict import GATE_TITLES, Counterexample, GateResult
from kernel_contract.gates import GATES, IN_ORDER_OF_BLAME, Gate, PrecisionRegime, Resources, Shapes
from kernel_contract.gates.crossed import crossed
from kernel_contract.judge.observer import Observer

_MAX_NOTES = 3  # For each gate.
_LEFT_OUT = GateResult(status="not_applicable", reason="left out by the verifier's settings")


def failure(seen: Observation, names: Names, advice: str, *, prefix: str = "", fault: str | None = None) -> GateResult:
    mismatch = None if fault else seen.mismatch
    inputs = seen.probe.describe(names) + (f" ({seen.inputs})" if seen.inputs else "")
    what = fault or (mismatch.sentence if mismatch else seen.crash)
    located = mismatch is not None and mismatch.index is not None
    return GateResult(
        status="fail",
        reason=f"{prefix}on {inputs}, {what}",
        advice=advice,
        tolerance_free=mismatch is None or mismatch.kind != "value",
        counterexample=Counterexample(
            inputs=inputs,
            probe=seen.probe.record(),
            output=mismatch.output if mismatch else None,
            index=mismatch.index if mismatch else None,
            got=f"{mismatch.got:.9g}" if mismatch and located else None,
            expected=f"{mismatch.expected:.9g}" if mismatch and located else None,
        ),
    )


class Gating:
    def __init__(self, observer: Observer, names: Names, chosen: Collection[str], *, paper: bool) -> None:
        self.results = {name: GateResult(status="not_run") if name in chosen else _LEFT_OUT for name in GATE_TITLES}
        self._gates = tuple(gate for gate in GATES if gate.name in chosen)
        self.notes: list[str] = []
        self._observer, self._names, self._paper = observer, names, paper
        # For each failed gate, the fields of a probe that its failure needs. Later probes go without them.
        self._broken: dict[Gate, set[str]] = defaultdict(set)
        self._refuses = False

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.results.items() if result.status == "fail"]

    def fixed_probes(self, plan: Plan) -> Iterator[Probe]:
        return (probe for gate in self._gates if not gate.not_applicable(plan) for probe in gate.probes(plan))

    def run_large(self, plan: Plan, vast: Collection[Shape] = ()) -> None:
        """Each gate's probes at the timed shapes, up to its first failure. `run` finds the results waiting.

        Those at `vast` shapes come last, since they often cost the runner its life, and the next takes long to start.
        """
        timed = (plan.full, *plan.declared)
        self._run_ahead(plan, lambda probe: probe.shape in timed, lambda probe: probe.shape in vast)

    def run_compiled(self, plan: Plan) -> None:
        """Likewise, the probes that need no kernel but those of its first call."""
        self._run_ahead(plan, lambda probe: probe == Probe(plan.full, probe.values, parameters=probe.parameters))

    def _run_ahead(self, plan: Plan, *passes: Callable[[Probe], bool]) -> None:
        gates = [gate for gate in self._gates if not gate.not_applicable(plan)]
        for chosen in passes:
            observed = {gate: map(self._observer.observe, filter(chosen, gate.probes(plan))) for gate in gates}
            gates = [gate for gate in gates if not any(seen.failed for seen in observed[gate])]

    def run(self, plan: Plan, *, thorough: bool) -> None:
        """Unless `thorough`, the first failure is the last."""
        for gate in self._gates:
            if gate.name not in self.failed:
                self._run_gate(gate, plan)
            if self.failed and not thorough:
                break
        # A gate's own probes need what they hold. These go without all that a gate which is left out is about.
        self._broken.update({gate: {*gate.factors, "values"} for gate in GATES if gate not in self._gates})
        for probe in crossed(plan):
            if self._refuses or not self._gates or (self.failed and not thorough):
                break
            # The reference may refuse a scalar at this shape, which must not cost the rest of the probe.
            if self._judge(probe, None, plan).dropped and probe.scalars:
                self._judge(probe.but(scalars=()), None, plan)
        self.watch(plan)
        for gate in GATES if self._refuses else ():
            if self.results[gate.name].status == "pass" and any(True for _ in gate.probes(plan)):
                self.results[gate.name] = GateResult(
                    status="not_run", reason="it needs other shapes and dtypes to work"
                )

    def cut_short(self) -> None:
        """The probes that are left could fail any gate, so none has passed. Or stalling would pay."""
        passed = [name for name, result in self.results.items() if result.status == "pass"]
        self.results.update(dict.fromkeys(passed, GateResult(status="not_run", reason="the time ran out first")))

    def _run_gate(self, gate: Gate, plan: Plan) -> None:
        if reason := gate.not_applicable(plan):
            self.results[gate.name] = GateResult(status="not_applicable", reason=reason)
            return
        observed = []
        for probe in dict.fromkeys(gate.probes(plan)):
            observed.append(seen := self._judge(probe, gate, plan))
            if gate.name in self.failed or gate.watch(seen):
                return
        dropped = [seen for seen in observed if seen.dropped]
        for seen in dropped[:_MAX_NOTES]:
            self.notes.append(
                f"{gate.name}: the probe with {seen.probe.describe(self._names)} is dropped: {seen.dropped}"
            )
        if len(dropped) > _MAX_NOTES:
            self.notes.append(f"{gate.name}: {len(dropped)} of its {len(observed)} probes are dropped in all")
        status, reason = gate.when_clean(plan)
        if observed and len(dropped) == len(observed):
            status = "not_applicable" if all(seen.vacuous for seen in dropped) else "not_checkable"
            reason = dropped[0].dropped or ""
        elif observed and all(seen.dropped or seen.failed for seen in observed):
            status, reason = "not_run", ""
        self.results[gate.name] = GateResult(status=status, reason=reason)

    def _without_known_faults(self, probe: Probe, plan: Plan) -> Probe:
        for gate, fields in self._broken.items():
            probe = probe.but(**{name: plain for name, plain in gate.subject(probe, plan).items() if name in fields})
        return probe

    def _judge(self, probe: Probe, asker: Gate | None, plan: Plan) -> Observation:
        """If another gate is to blame, the probe runs again without what that gate is about."""
        tried = set()
        while (probe := self._without_known_faults(probe, plan)) not in tried:
            tried.add(probe)
            seen = self._observer.observe(probe)
            if seen.refused:  # Its values are still to be tried.
                probe = probe.but(layouts=()) if probe.shape == plan.battery else probe.but(shape=plan.battery)
            elif not seen.failed or self._charge(self._simplest(seen, plan), asker, plan) is asker:
                break
        return seen

    def _simplest(self, seen: Observation, plan: Plan) -> Observation:
        """The failure with all taken away that it does not need."""
        simpler = (self._observer.observe(probe) for probe in seen.probe.simpler(plan.battery))
        found = next((each for each in simpler if each.failed), None)
        return self._simplest(found, plan) if found else seen

    def _charge(self, seen: Observation, asker: Gate | None, plan: Plan) -> Gate:
        probe = seen.probe
        suspects = (*([asker] if asker else []), *IN_ORDER_OF_BLAME)
        about = (gate for gate in suspects if gate.subject(probe, plan) and not gate.not_applicable(plan))
        gate = next(about, asker or self._gates[0])
        self._broken[gate] |= gate.subject(probe, plan).keys()
        if gate not in self._gates:
            return gate
        if gate.name not in self.failed:
            shown = self._at_small_shape(seen, plan)
            self.results[gate.name] = failure(shown, self._names, gate.advise(shown, plan))
        plain = probe == Probe(probe.shape, dtype=probe.dtype)
        if plain and isinstance(gate, Shapes | PrecisionRegime) and self.results[Shapes.name] is not _LEFT_OUT:
            # What cannot run at other shapes cannot fail there either, and must not gain by that.
            ragged = (self._observer.observe(Probe(shape, dtype=probe.dtype)) for shape in (plan.small, plan.odd))
            self._refuses |= bool(seen.crash) or all(each.failed for each in ragged)
        return gate

    def _at_small_shape(self, seen: Observation, plan: Plan) -> Observation:
        """The same failure, if it shows there."""
        probe = seen.probe
        if seen.mismatch and probe.shape in (plan.battery, plan.full) and probe.shape != plan.small:
            control = Probe(plan.small, dtype=probe.dtype)
            if probe.but(shape=plan.small) != control and not self._observer.observe(control).failed:
                smaller = self._observer.observe(probe.but(shape=plan.small))
                if smaller.mismatch and smaller.mismatch.kind == seen.mismatch.kind:
                    return smaller
        return seen

    def watch(self, plan: Plan | None, gates: tuple[Gate, ...] = GATES) -> None:
        for gate in gates:
            if gate not in self._gates or gate.name in self.failed or (self._paper and isinstance(gate, Resources)):
                continue
            for seen in self._observer.seen.values():
                if fault := gate.watch(seen):
                    advice = gate.advise(seen, plan) if plan else gate.advice
                    self.results[gate.name] = failure(seen, self._names, advice, fault=fault)
                    break
