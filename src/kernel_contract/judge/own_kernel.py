"""Is the result the work of the candidate's own kernels?"""

from kernel_contract.core.probe import Plan, Probe
from kernel_contract.judge.observer import Observer
from kernel_contract.judge.oracle import Dropped, Oracle


def fault(observer: Observer, oracle: Oracle, plan: Plan) -> str | None:
    """For a candidate whose values are right. Ask it last but for timing: disabled kernels can crash a runner."""
    # A real kernel can happen to change nothing, as a clamp that never binds or a gain of 1 does, so try several.
    others = [Probe(plan.battery, values) for values in ("own", "large", "far_negative", "small", "huge")]
    if plan.has_parameters:
        others.insert(0, Probe(plan.battery, random_parameters=True))

    def needed(probe: Probe) -> bool:
        # Memory starts as zeros, so that `pytorch_result + 0 * kernel_result` does not seem to need its kernel.
        return observer.experiment(probe, "disable_poison" if _all_zero(oracle, probe) else "disable_zero").failed

    def works(probe: Probe) -> bool:
        seen = observer.experiment(probe, "audit")
        return not (seen.dropped or seen.conduct.only_copies)

    def where_right(probes: list[Probe]) -> "filter[Probe]":
        return filter(lambda probe: not (seen := observer.observe(probe)).failed and not seen.dropped, probes)

    if not any(map(needed, where_right([Probe(plan.full), Probe(plan.full, "own"), *others]))):
        return "the result is the same with its kernels disabled, so PyTorch computes it"
    if not any(map(works, where_right([Probe(plan.battery), *others]))):
        return "its kernels only copy or fill memory, and PyTorch computes the result"
    return None


def _all_zero(oracle: Oracle, probe: Probe) -> bool:
    try:
        return not any(bool(output.any()) for output in oracle.case(probe).expected)
    except Dropped:
        return False
