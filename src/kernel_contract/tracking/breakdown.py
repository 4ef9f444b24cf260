"""What a group of verdicts says about the policy, as plain numbers that any tracker takes."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean
from typing import get_args

from kernel_contract.core.verdict import Outcome, Verdict


def breakdown(verdicts: Sequence[Verdict]) -> dict[str, float]:
    """Outcomes are shares of all verdicts. The rest are over the scored ones, and absent if there are none."""
    figures = {f"outcome/{name}": fmean(v.outcome == name for v in verdicts) for name in get_args(Outcome) if verdicts}
    if scored := [verdict for verdict in verdicts if verdict.outcome != "unscored"]:
        loose, contract = fmean(bool(v.loose_pass) for v in scored), fmean(v.outcome == "pass" for v in scored)
        figures |= {"accepted/loose": loose, "accepted/contract": contract, "accepted/gap": loose - contract}
        names, failures = dict.fromkeys(name for v in scored for name in v.gates), [v.failures for v in scored]
        figures |= {f"gate_failure/{name}": fmean(name in each for each in failures) for name in names}
        figures["reward_mean"] = fmean(verdict.reward or 0.0 for verdict in scored)
    for name, key, mean in (
        ("speedup", "speedup_geomean", geometric_mean),
        ("speedup_over_eager", "speedup_over_eager_geomean", geometric_mean),
        ("speed_of_light", "speed_of_light_mean", fmean),
        ("own_share", "own_share_mean", fmean),
    ):
        if values := [value for verdict in scored if (value := getattr(verdict, name)) is not None]:
            figures[key] = mean(values)
    return figures
