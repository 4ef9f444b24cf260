"""CMP-03: other shapes, other layouts, and every autotuning config."""

from collections.abc import Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Backward, Probe
from kernel_contract.gates.base import Gate

_MOST_COUNTS = 4


class Shapes(Gate):
    name = "CMP-03"
    advice = "Take sizes from the arguments, mask every tail, and mind the limits of blocks, grids and 32-bit offsets."
    factors = ("shape", "layouts", "edge", "config")

    def probes(self, plan: Plan) -> Iterator[Probe]:
        # With other parameters, so that a wrong offset into a constant gain shows.
        shapes = (plan.small, plan.odd, plan.battery, plan.ones, *plan.longer, *plan.guided)
        yield from (Probe(shape, parameters=plan.changed) for shape in shapes)
        counts = [scalars for scalars in plan.extremes if type(scalars[0][1]) is int][:_MOST_COUNTS]
        yield from (
            Probe(shape, scalars=scalars) for scalars in ((), *plan.scalars, *counts) for shape in plan.remainders
        )
        for layout in ("transposed", "channels_last", "padded", "sliced", "offset"):
            yield Probe(plan.battery, layouts=plan.laid_out(layout))
        yield from plan.at_edges(Probe())
        backward: Backward | None = "once" if plan.backward else None
        for shape in (plan.full if plan.on_gpu else plan.battery, plan.odd, *plan.aligned):
            yield from (Probe(shape, config=config, backward=backward) for config in range(plan.configs))
        yield from (Probe(shape, values) for shape in plan.declared for values in ("own", "signed"))
        yield from (Probe(shape, layouts=plan.laid_out("transposed")) for shape in plan.declared)
        yield from (Probe(shape, backward=backward) for shape in plan.declared * plan.backward)
        yield from (Probe(shape) for shape in plan.vast)

    def watch(self, seen: Observation) -> str | None:
        return "a kernel reads or writes outside its tensors" if seen.conduct.out_of_bounds else None

    def advise(self, seen: Observation, plan: Plan) -> str:
        if seen.probe.config is not None:
            return "Any config may win the tuning: derive the grid from the config, and make each one right."
        return "Honour each tensor's own strides, or call .contiguous()." if seen.probe.layouts else self.advice
