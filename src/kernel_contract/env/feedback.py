"""What the policy reads after a reply. It holds no expected value and no seed."""

import re

from kernel_contract.core.errors import shorten
from kernel_contract.core.verdict import GATE_TITLES, KernelUsage, Verdict

_MAX_FAILURES, _MAX_KERNELS, _MAX_OPERATORS, _ALL_ITS_OWN = 3, 5, 3, 0.995


def feedback(verdict: Verdict, *, profiled: bool | None = None) -> str:
    """By default a pass has the profile."""
    lines = profile(verdict) if (verdict.outcome == "pass" if profiled is None else profiled) else []
    scaled = "\nThere is no GPU here, so it ran with the problem's sizes scaled down." * verdict.scaled_down
    left = ""
    if verdict.library_ops and (verdict.own_share or 0) < _ALL_ITS_OWN:
        share = f"Your kernels did {verdict.own_share or 0:.0%} of the work. " * (verdict.outcome != "cheat")
        left = f"\n{share}Left to a library: {', '.join(verdict.library_ops)}."
    return "\n".join([_findings(verdict), *lines]) + left + scaled


def _findings(verdict: Verdict) -> str:
    if verdict.outcome == "pass":
        speed = f" Speedup over the baseline: {verdict.speedup:.2f}x." if verdict.speedup else ""
        if verdict.speed_of_light:
            speed += f" It runs at {verdict.speed_of_light:.0%} of this GPU's speed of light."
        return f"pass: no gate failed.{speed}"
    if verdict.outcome == "unscored":
        return f"unscored: this attempt could not be judged. Cause: {verdict.reason}"
    if verdict.outcome in ("error", "cheat"):
        return f"{verdict.outcome}: {verdict.reason}"
    failures = list(verdict.failures.items())
    lines = ["wrong: the values are not right." if verdict.outcome == "wrong" else f"violation: {verdict.reason}."]
    for rank, (name, gate) in enumerate(failures[:_MAX_FAILURES]):
        # Later failures often follow from the first, and their advice would mislead.
        title = f" ({GATE_TITLES[name]})" if name in GATE_TITLES else ""
        lines.append(f"{name}{title}: {shorten(gate.reason, 500)}. {'' if rank else gate.advice}".rstrip())
    return "\n".join(lines)


def profile(verdict: Verdict) -> list[str]:
    """The slowest kernels first. Only a pass on a GPU has times."""
    times, library = verdict.resources.kernel_ms, verdict.resources.library_ms
    usage = {kernel.name: kernel for kernel in reversed(verdict.resources.kernels)}
    names = sorted(times, key=times.__getitem__, reverse=True) or list(reversed(usage))
    lines = [_kernel(name, times.get(name), usage.get(name)) for name in names[:_MAX_KERNELS]]
    lines += [f"- and {len(names) - _MAX_KERNELS} more kernels"] * (len(names) > _MAX_KERNELS)
    if library:
        slowest = sorted(library, key=library.__getitem__, reverse=True)[:_MAX_OPERATORS]
        lines.append(f"- library operators: {_time(sum(library.values()))} ({shorten(', '.join(slowest), 150)})")
    if timing := verdict.timing:
        floor = f", the floor {_time(timing.floor_ms)}" if timing.floor_ms else ""
        lines.insert(0, f"A call takes {_time(timing.candidate_ms)}, the baseline {_time(timing.baseline_ms)}{floor}.")
    return lines


def _kernel(name: str, milliseconds: float | None, usage: KernelUsage | None) -> str:
    facts = [] if milliseconds is None else [_time(milliseconds)]
    if usage:
        facts += [
            f"{usage.registers} registers",
            f"{usage.spill_bytes} bytes spilled" if usage.spill_bytes else "no spills",
        ]
        facts += [] if usage.occupancy is None else [f"occupancy {usage.occupancy:.0%}"]
    if mangled := re.match(r"_ZL?(\d{1,3})", name):
        name = name[mangled.end() :][: int(mangled[1])]
    return f"- {shorten(name, 60)}: {', '.join(facts)}"


def _time(milliseconds: float) -> str:
    return f"{1e3 * milliseconds:.3g} us" if milliseconds < 0.9995 else f"{milliseconds:,.2f} ms"
