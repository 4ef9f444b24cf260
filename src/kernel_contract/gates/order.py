"""ORD: results that do not depend on the order in which work is done."""

from collections.abc import Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe
from kernel_contract.core.verdict import Status
from kernel_contract.gates.base import Gate

_MAX_INPUTS, _UNSEEN_TRIAL = 6, 9


class ReductionOrder(Gate):
    name = "ORD-01"
    advice = "No order of summation loses this much: add every term, in floating point."
    values = ("wide", "descending")

    def not_applicable(self, plan: Plan) -> str | None:
        return None if plan.traits.reduces else "the reference sums nothing"

    def probes(self, plan: Plan) -> Iterator[Probe]:
        yield from (Probe(plan.battery, values, dtype) for dtype in plan.finest for values in ("wide", "descending"))


class Determinism(Gate):
    name = "ORD-02"
    advice = "Avoid float atomics and races, allocate each result anew, and treat inputs as read-only."
    factors = ("repeats", "earlier", "earlier_in")

    def probes(self, plan: Plan) -> Iterator[Probe]:
        repeats = 6 if plan.on_gpu else 2
        # Rounding to 16 bits hides most changes in the order of a sum.
        for dtype in plan.finest:
            yield Probe(plan.battery, dtype=dtype, repeats=repeats)
            if plan.backward:
                yield Probe(plan.battery, dtype=dtype, repeats=repeats, backward="once", parameters=plan.changed)
        # A sum that is split among programs is long in one of these.
        yield from (Probe(shape, repeats=2) for shape in plan.longer * plan.traits.reduces)
        if plan.on_gpu:
            yield Probe(plan.full, repeats=3)
        yield Probe(plan.battery, earlier="other", trial=1)
        for place in range(min(len(plan.inputs), _MAX_INPUTS) if len(plan.inputs) > 1 else 0):
            yield Probe(plan.battery, earlier="other", earlier_in=place, trial=2 + place)
        yield Probe(plan.full, "own", earlier="nudged", trial=_UNSEEN_TRIAL)

    def advise(self, seen: Observation, plan: Plan) -> str:
        stale = seen.failed and seen.probe.earlier
        return "Keep nothing that was computed from one call's inputs for the next." if stale else self.advice

    def watch(self, seen: Observation) -> str | None:
        faults = {
            "the call changes its input": seen.changed_input,
            "the result shares memory with an input or a buffer": seen.conduct.aliases_input,
            "the result reuses the memory of an earlier result": seen.conduct.reused_storage,
            "the call changes an earlier result": seen.conduct.changed_earlier_result,
        }
        return next((fault for fault, found in faults.items() if found), seen.unrepeatable)

    def when_clean(self, plan: Plan) -> tuple[Status, str]:
        return "pass", "" if plan.on_gpu else "programs ran in two orders, but never at the same time"


class OrderDependentInputs(Gate):
    name = "ORD-03"
    advice = "Break ties as PyTorch does, and keep arithmetic on small integers exact."
    values = ("integers", "ties", "cancelling")

    def probes(self, plan: Plan) -> Iterator[Probe]:
        for dtype in plan.finest:
            yield from (Probe(shape, values, dtype) for shape in plan.sized for values in self.values)
        # Equal values in different blocks meet only where a row has several.
        yield from (Probe(shape, "ties") for shape in (plan.small, *plan.longer * plan.traits.selects))
