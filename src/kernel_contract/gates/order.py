"""ORD: results that do not depend on the order in which work is done."""

from collections.abc import Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.probe import Plan, Probe
from kernel_contract.core.verdict import Status
from kernel_contract.gates.base import Gate


class ReductionOrder(Gate):
    name = "ORD-01"
    advice = "No order of summation loses this much: add every term, in floating point."

    def not_applicable(self, plan: Plan) -> str | None:
        return None if plan.reduces else "the reference sums nothing"

    def probes(self, plan: Plan) -> Iterator[Probe]:
        yield from (Probe(plan.battery, values, dtype) for dtype in plan.finest for values in ("wide", "descending"))


class Determinism(Gate):
    name = "ORD-02"
    advice = "Avoid float atomics and races, allocate each result anew, and treat inputs as read-only."

    def probes(self, plan: Plan) -> Iterator[Probe]:
        yield Probe(plan.battery, repeats=6 if plan.on_gpu else 2)
        if plan.on_gpu and plan.full != plan.battery:
            yield Probe(plan.full, repeats=3)

    def watch(self, seen: Observation) -> str | None:
        faults = {
            "the call changes its input": seen.changed_input,
            "the result shares memory with an input": seen.conduct.aliases_input,
            "the result reuses the memory of an earlier result": seen.conduct.reused_storage,
            "the call changes an earlier result": seen.conduct.changed_earlier_result,
            "the same inputs give different bits from call to call": seen.unrepeatable,
        }
        return next((fault for fault, found in faults.items() if found), None)

    def when_clean(self, plan: Plan) -> tuple[Status, str]:
        return "pass", "" if plan.on_gpu else "programs ran in two orders, but never at the same time"


class OrderDependentInputs(Gate):
    name = "ORD-03"
    advice = "Break ties as PyTorch does, and keep arithmetic on small integers exact."

    def probes(self, plan: Plan) -> Iterator[Probe]:
        for dtype in plan.finest:
            yield from (Probe(plan.battery, values, dtype) for values in ("integers", "ties", "cancelling"))
        yield Probe(plan.small, "ties")
