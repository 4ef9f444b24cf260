"""PRC: the working precision is what the task declares, in storage and in totals."""

from collections.abc import Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe
from kernel_contract.gates.base import Gate

_STEADY = ("steady_high", "steady_low")
_FEW_LEFT = ("huge_lowest", "huge_highest")


class PrecisionRegime(Gate):
    name = "PRC-01"
    advice = "Support every declared dtype, return the reference's dtype, and cast to no narrower one."
    values = ("huge", "first_huge", "tiny", "wide_integers", "huge_positive", "huge_negative", *_FEW_LEFT)
    factors = ("dtype",)

    def probes(self, plan: Plan) -> Iterator[Probe]:
        yield from (Probe(shape, values) for shape in plan.sized for values in ("huge", "tiny", "wide_integers"))
        yield from (Probe(shape, "huge") for shape in plan.declared)  # Each is timed, and may have a path of its own.
        # A finite stand-in for infinity, such as padding with -1e9, is a narrower range too.
        # In fp16 a sum of two such values overflows, which a clamp would hide. Products and softmax meet it earlier.
        in_half = "float16" in plan.other_dtypes and not (plan.traits.products or plan.traits.masks)
        # At this size one rounding to bf16 decides a softmax, which then excuses any result.
        in_single = "float32" in plan.other_dtypes and plan.traits.masks
        for dtype in (None, *["float16"] * in_half, *["float32"] * in_single):
            yield from (Probe(plan.small, values, dtype) for values in ("huge_positive", "huge_negative"))
        if plan.traits.masks and len(plan.sources) > 1:  # Scores from two huge inputs may overflow in a right kernel.
            yield Probe(plan.battery, "first_huge")
        for values in _FEW_LEFT * (plan.traits.masks and plan.has_integers):  # Then a row's best score can be far down.
            yield Probe(plan.small, values, plan.finest[-1])
        for dtype in plan.other_dtypes:
            yield from (Probe(plan.battery, values, dtype) for values in ("signed", "own", "large", "huge", "tiny"))
            yield from (Probe(shape, values, dtype) for shape in plan.declared for values in ("signed", "large"))

    def watch(self, seen: Observation) -> str | None:
        return seen.wrong_dtype

    def advise(self, seen: Observation, plan: Plan) -> str:
        if "huge" in seen.probe.values and not seen.wrong_dtype:
            return "Keep the dtype's whole range: pad and start a maximum with infinity, and cast to no narrower dtype."
        return self.advice


class Accumulation(Gate):
    name = "PRC-02"
    advice = "Keep running totals, and a recurrence's state and decay, in fp32."
    values = ("heavy", "near_one", *_STEADY)

    def not_applicable(self, plan: Plan) -> str | None:
        return None if plan.traits.reduces or (plan.traits.carries and plan.narrow) else "the reference sums nothing"

    def probes(self, plan: Plan) -> Iterator[Probe]:
        for dtype in (None, *plan.other_dtypes) * plan.traits.reduces:
            yield Probe(plan.battery, "heavy", dtype)
            # The summed dimension is long in one of these, so a 16-bit total stops growing.
            yield from (Probe(shape, "near_one", dtype) for shape in (plan.battery, *plan.longer))
        # Under steady inputs a rounded state stalls short of its limit, by a rounding for each step that it remembers.
        for dtype in plan.narrow[:1] * plan.traits.carries:
            yield from (Probe(shape, values, dtype) for shape in plan.longer or (plan.battery,) for values in _STEADY)
