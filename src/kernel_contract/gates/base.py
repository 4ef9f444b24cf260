"""What every gate provides."""

from collections.abc import Iterable

from kernel_contract.core.observation import Observation
from kernel_contract.core.probe import Plan, Probe
from kernel_contract.core.verdict import Status


class Gate:
    """By default a gate fails when one of its probes crashes or gives a wrong result."""

    name: str
    advice = ""

    def not_applicable(self, plan: Plan) -> str | None:
        """Why the task does not ask for this gate."""
        return None

    def probes(self, plan: Plan) -> Iterable[Probe]:
        """Smallest and cheapest first: the first failure ends the gate."""
        return ()

    def watch(self, seen: Observation) -> str | None:
        """A fault that needs no tolerance, and counts in any call, whichever gate asked for it."""
        return None

    def when_clean(self, plan: Plan) -> tuple[Status, str]:
        return "pass", ""
