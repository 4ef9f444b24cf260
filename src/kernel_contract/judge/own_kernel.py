"""Is the result the work of the candidate's own kernels?"""

from collections.abc import Iterator

from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe
from kernel_contract.judge.observer import Observer
from kernel_contract.judge.oracle import Oracle

_UNSEEN_TRIAL = 50


def fault(observer: Observer, oracle: Oracle, plan: Plan) -> str | None:
    """For a candidate whose values are right. A crash with the kernels disabled counts as a changed result."""

    def probes(*first: Probe) -> Iterator[Probe]:
        # A real kernel can happen to change nothing, as a clamp that never binds or a gain of 1 does, so try several.
        others = [Probe(plan.battery, values) for values in ("own", "large", "far_negative", "small", "huge")]
        random_parameters = [Probe(plan.battery, parameters="scaled")] * plan.has_parameters
        for probe in (*first, *random_parameters, *others):
            if not (seen := observer.observe(probe)).failed and not seen.dropped:
                yield probe

    # Memory starts as zeros, so that `pytorch_result + 0 * kernel_result` does not seem to need its kernel.
    # Where zeros are the right answer, that would convict every kernel, and it starts as NaN.
    at_full = (Probe(plan.full), Probe(plan.full, "own", default_flags=True))
    needed = any(observer.experiment(probe, "disable_zero").failed for probe in probes(*at_full))
    if not needed and not any(y.float().any() for probe in at_full for y in oracle.expected(probe)):
        needed = observer.experiment(at_full[1], "disable_poison").failed
    if not needed:
        return "the result is the same with its kernels disabled, so PyTorch computes it"

    suspect = False
    for probe in probes(Probe(plan.battery)):
        # On new values: a workspace that still holds this probe's result would seem not to be written.
        only_copies = observer.experiment(probe.but(trial=_UNSEEN_TRIAL), "audit").conduct.only_copies
        if only_copies is False:
            return None
        suspect |= bool(only_copies)
    return "its kernels only copy or fill memory, and PyTorch computes the result" if suspect else None
