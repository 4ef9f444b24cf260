"""EXC: NaN, infinity and subnormal numbers."""

from collections.abc import Iterator

from kernel_contract.core.probe import Plan, Poison, Probe
from kernel_contract.gates.base import Gate

_MAX_SOURCES = 8
_NO_FLOATS = "the task has no random floating-point input"


class NonFinite(Gate):
    name = "EXC-01"
    advice = (
        "NaN and infinity must reach the outputs that depend on them, and no others. "
        "tl.maximum, tl.minimum, tl.max and fmaxf drop NaN; tl.where(x < 0, 0, x) keeps it."
    )

    def not_applicable(self, plan: Plan) -> str | None:
        return None if plan.sources else _NO_FLOATS

    def probes(self, plan: Plan) -> Iterator[Probe]:
        base = Probe(plan.battery, "own")
        for source in range(min(plan.sources, _MAX_SOURCES)):
            yield from (base.but(poison=Poison(value, source)) for value in ("nan", "inf", "-inf"))
        yield base.but(poison=Poison("nan", dense=True))
        yield from (base.but(poison=Poison("nan"), dtype=dtype) for dtype in plan.other_dtypes)
        if plan.full != plan.battery:
            yield Probe(plan.full, "own", poison=Poison("nan"))


class Subnormals(Gate):
    name = "EXC-02"
    advice = "Keep subnormal numbers: no flush to zero, and no --use_fast_math."

    def not_applicable(self, plan: Plan) -> str | None:
        return None if plan.sources else _NO_FLOATS

    def probes(self, plan: Plan) -> Iterator[Probe]:
        for dtype in (None, *plan.other_dtypes):
            yield Probe(plan.battery, "subnormal", dtype)
            if plan.sources > 1:
                yield Probe(plan.battery, "subnormal_first", dtype)
