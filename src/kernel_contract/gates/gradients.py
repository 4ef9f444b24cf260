"""CMP-02: the reference's gradients."""

from collections.abc import Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import DISCRETE, Poison, Probe
from kernel_contract.gates.base import Gate


class Gradients(Gate):
    name = "CMP-02"
    advice = "The backward must give the reference's gradient for every floating-point input and parameter."
    factors = ("backward",)

    def not_applicable(self, plan: Plan) -> str | None:
        if plan.profile == "paper":
            return "left out of the paper profile"
        return None if plan.backward else "the task has no backward"

    def probes(self, plan: Plan) -> Iterator[Probe]:
        base = Probe(plan.battery, backward="once", parameters=plan.changed)
        yield from (base.but(values=values) for values in ("signed", "own", "large", "kinks", "sparse"))
        if plan.has_parameters and not (plan.traits.reduces or plan.traits.products):
            yield base.but(values="kinks", parameters="whole")  # A gain or a bias would move them off the kinks.
        yield from (base.but(shape=shape) for shape in (plan.small, plan.odd, plan.ones, *plan.longer))
        for layout in ("transposed", "sliced"):
            yield base.but(layouts=plan.laid_out(layout, backward=True))
        yield from (base.but(dtype=dtype) for dtype in plan.other_dtypes)
        yield from (base.but(values="small", dtype=dtype) for dtype in plan.finest)
        yield base.but(shape=plan.small, values="tiny")  # A guard that the reference does not have.
        yield from (base.but(backward=steps) for steps in ("twice", "interleaved", "partial"))
        if plan.has_borders:  # The other forward has them in reverse, which changes only uneven ones.
            yield base.but(backward="interleaved", values="varied")
        yield from (base.but(scalars=scalars) for scalars in plan.scalars)
        yield from (base.but(values=values) for values in DISCRETE * plan.has_integers)
        if plan.traits.masks and plan.sources and plan.sources[0]:
            yield base.but(poison=Poison("-inf", 0, axis=-1))
        yield from plan.at_edges(base)

    def advise(self, seen: Observation, plan: Plan) -> str:
        probe = seen.probe
        causes = {
            "The backward must leave what it saved, and the output gradient, as they are.": probe.backward == "twice",
            "Save what the backward needs in ctx, in tensors of that call's own.": probe.backward == "interleaved",
            "Inputs and output gradients may have any strides: honour them, or call .contiguous().": probe.layouts,
            "At a kink, give the gradient that PyTorch gives.": probe.values in ("kinks", "sparse", "zero", "ties"),
        }
        return next((advice for advice, found in causes.items() if found), self.advice)
