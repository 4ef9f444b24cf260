"""What runs must share to be compared."""

from collections import defaultdict
from itertools import combinations

from kernel_contract.core.errors import shorten
from kernel_contract.reporting.attempts import RunAttempts
from kernel_contract.runs.records import RunError


def refuse_other_customs(runs: list[RunAttempts]) -> None:
    for name in dict.fromkeys(name for run in runs for name in run.custom):
        if len(holders := {run.custom.get(name, "the default"): run.name for run in runs}) > 1:
            found = "; ".join(f"{run} has {value}" for value, run in holders.items())
            raise RunError(f"runs that differ in their {name} are ranked together only with --mixed: {found}")


def lesser_differences(runs: list[RunAttempts]) -> list[str]:
    """Those that are named, and not refused."""
    manifests = {run.name: run.manifest.verifier | run.manifest.machine for run in runs if run.manifest}
    found = []
    for name in ("timeout", "memory_limit_gb", "torch", "triton"):
        holders = defaultdict(list)
        for run, settings in manifests.items():
            if name in settings:
                holders[str(settings[name])].append(run)
        if len(holders) > 1:
            told = "; ".join(f"{value} in {shorten(', '.join(held), 200)}" for value, held in holders.items())
            found.append(f"The runs differ in {name}: {told}.")
    return found


def common_conditions(runs: list[RunAttempts]) -> dict[str, str]:
    common = {}
    for name in dict.fromkeys(name for run in runs for name in run.conditions):
        holders = {value: run.name for run in runs for value in sorted(run.conditions[name])}
        if len(holders) > 1:
            found = "; ".join(f"{run} has {value}" for value, run in holders.items())
            cure = ". Copy some with kcontract reweight --reward-version" * (name == "reward version")
            raise RunError(f"runs with different {name} cannot be ranked together: {found}{cure}")
        common[name] = next(iter(holders))
    for first, second in combinations(runs, 2):
        for task in sorted(first.versions.keys() & second.versions.keys()):
            ours, theirs = first.versions[task], second.versions[task]
            if ours - theirs and theirs - ours:
                raise RunError(
                    f"runs with different task versions cannot be ranked together: {shorten(task, 100)} is "
                    f"{min(ours - theirs)} in {first.name}, and {min(theirs - ours)} in {second.name}"
                )
    return common
