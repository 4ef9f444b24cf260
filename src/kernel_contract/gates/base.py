"""What every gate provides."""

from collections.abc import Iterable
from typing import Any

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe
from kernel_contract.core.verdict import Status


class Gate:
    """A gate fails when a probe crashes or gives a wrong result because of something that the gate is about."""

    name: str
    advice = ""
    values: tuple[str, ...] = ()  # The kinds of input that it is about,
    factors: tuple[str, ...] = ()  # and the other fields of a probe.

    def not_applicable(self, plan: Plan) -> str | None:
        """Why the task does not ask for this gate."""
        return None

    def probes(self, plan: Plan) -> Iterable[Probe]:
        """Those that run under every seed. Smallest and cheapest first: the first failure ends the gate."""
        return ()

    def subject(self, probe: Probe, plan: Plan) -> dict[str, Any]:
        """The fields in which this probe holds something that the gate is about, with their ordinary values."""
        plain = Probe(probe.shape if probe.shape == plan.full else plan.battery)
        names = (*self.factors, *["values"] * (probe.values in self.values))
        return {name: getattr(plain, name) for name in names if getattr(probe, name) != getattr(plain, name)}

    def watch(self, seen: Observation) -> str | None:
        """A fault that needs no tolerance, and counts in any call, whichever gate asked for it."""
        return None

    def advise(self, seen: Observation, plan: Plan) -> str:
        return self.advice

    def when_clean(self, plan: Plan) -> tuple[Status, str]:
        return "pass", ""
