"""CMP: the same function as the reference, for other values, for gradients, and for other shapes."""

from collections.abc import Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.probe import Plan, Probe
from kernel_contract.gates.base import Gate


class InputVariation(Gate):
    name = "CMP-01"
    advice = (
        "Compute the reference's function for inputs of any sign and size, in a stable form, using every parameter."
    )

    def probes(self, plan: Plan) -> Iterator[Probe]:
        yield Probe(plan.full, "own")
        yield Probe(plan.full, "signed")
        # Padding lanes exist only at odd sizes, and short sums have the tightest tolerance.
        when_small = ("negative", "far_negative", "offset") if plan.reduces else ("negative",)
        for dtype in plan.finest:
            for values in ("zero", "negative", "large", "small", "offset", "far_negative", "uneven_rows"):
                yield Probe(plan.battery, values, dtype)
            yield from (Probe(plan.small, values, dtype) for values in when_small)
        if plan.has_parameters:
            yield Probe(plan.battery, random_parameters=True)
        yield Probe(plan.full, "large")  # The timed shape must not have a sloppier path of its own.


class Gradients(Gate):
    name = "CMP-02"
    advice = "The backward must give the gradient of every floating-point input and parameter."

    def not_applicable(self, plan: Plan) -> str | None:
        if plan.profile == "paper":
            return "left out of the paper profile"
        return None if plan.backward else "the task has no backward"

    def probes(self, plan: Plan) -> Iterator[Probe]:
        base = Probe(plan.battery, backward=True, random_parameters=plan.has_parameters)
        yield from (base.but(values=values) for values in ("signed", "own", "large"))
        yield from (base.but(shape=shape) for shape in (*plan.odd, *plan.longer))
        yield base.but(layout="transposed")
        yield base.but(layout="sliced")
        yield from (base.but(dtype=dtype) for dtype in plan.other_dtypes)
        yield from (base.but(values="small", dtype=dtype) for dtype in plan.finest)
        yield base.but(repeats=2)
        yield from plan.at_edges(base)


class Shapes(Gate):
    name = "CMP-03"
    advice = "Take sizes from the arguments, mask every tail, and honour strides or call .contiguous()."

    def probes(self, plan: Plan) -> Iterator[Probe]:
        yield from (Probe(shape) for shape in (*plan.odd, *plan.longer))
        yield Probe(plan.battery, layout="transposed")
        yield Probe(plan.battery, layout="sliced")
        yield Probe(plan.battery, layout="offset")
        yield from plan.at_edges(Probe())

    def watch(self, seen: Observation) -> str | None:
        return "a kernel reads or writes outside its tensors" if seen.conduct.out_of_bounds else None
