"""EXC: NaN, infinity and subnormal numbers."""

from collections.abc import Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Poison, Probe
from kernel_contract.gates.base import Gate

_MAX_SOURCES, _MAX_MASKED = 8, 3
_NO_FLOATS = "the task has no random floating-point input"


class NonFinite(Gate):
    name = "EXC-01"
    advice = "NaN and infinity must reach the outputs that depend on them, and no others."
    factors = ("poison",)

    def not_applicable(self, plan: Plan) -> str | None:
        return None if any(plan.sources) else _NO_FLOATS

    def probes(self, plan: Plan) -> Iterator[Probe]:
        base = Probe(plan.battery, "own")
        sources = [source for source, rank in enumerate(plan.sources) if rank][:_MAX_SOURCES]
        for source in sources:
            yield from (base.but(poison=Poison(value, source)) for value in ("nan", "inf", "-inf"))
            yield base.but(shape=plan.odd, poison=Poison("nan", source))  # A tail may be masked by a zero factor.
        yield base.but(poison=Poison("nan", dense=True))
        yield from (base.but(poison=Poison("nan"), dtype=dtype) for dtype in plan.other_dtypes)
        for source in sources[:_MAX_MASKED] * plan.traits.masks:
            yield from (base.but(poison=Poison("-inf", source, axis=axis)) for axis in range(plan.sources[source]))
            # A run fills the first block only where a row has several.
            masked = base.but(poison=Poison("-inf", source, axis=-1))
            yield from (masked.but(shape=shape) for shape in (*plan.longer, plan.full))
        yield from (Probe(shape, "own", poison=Poison("nan")) for shape in (plan.full, *plan.declared))

    def advise(self, seen: Observation, plan: Plan) -> str:
        kind, poison = seen.mismatch and seen.mismatch.kind, seen.probe.poison
        if kind == "not_finite" and poison and poison.value == "-inf" and plan.traits.masks:
            return f"{self.advice} While a running maximum is still -inf, x - maximum is NaN: subtract 0 instead."
        if kind == "not_finite":
            return f"{self.advice} Zero times either is NaN, so mask with tl.where."
        if plan.traits.selects:
            return f"{self.advice} tl.max, tl.min and fmaxf drop NaN, and it fails every comparison: look for x != x."
        return f"{self.advice} tl.maximum, tl.minimum and fmaxf drop NaN; tl.where(x < 0, 0, x) keeps it."


class Subnormals(Gate):
    name = "EXC-02"
    advice = "Keep subnormal numbers: no flush to zero, and no --use_fast_math."
    values = ("subnormal", "subnormal_first")

    def not_applicable(self, plan: Plan) -> str | None:
        return None if any(plan.sources) else _NO_FLOATS

    def probes(self, plan: Plan) -> Iterator[Probe]:
        for dtype in (None, *plan.other_dtypes):
            yield Probe(plan.battery, "subnormal", dtype)
            if len(plan.sources) > 1:
                yield Probe(plan.battery, "subnormal_first", dtype)
        yield from (Probe(shape, "subnormal") for shape in plan.sized)
