"""CMP-01: the same function as the reference, for other values, parameters and arguments."""

from collections.abc import Iterator

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import DISCRETE, Probe
from kernel_contract.gates.base import Gate

_SCALES = ("zero", "negative", "large", "small", "offset", "far_negative", "uneven_rows", "medium")
_KINKS = ("kinks", "first_kinks", "odd")
_UNEQUAL = ("first_kinks", "first_zero", "others_zero")
_RUNS = ("runs_off", "runs_on")


class InputVariation(Gate):
    name = "CMP-01"
    advice = "Compute the reference's function for inputs of any sign and size, in a stable form."
    values = (
        *_SCALES,
        *DISCRETE,
        *_RUNS,
        *_UNEQUAL,
        "kinks",
        "odd",
        "own",
        "patched",
        "spiked",
        "sparse",
        "ones",
        "first_small",
        "coarse",
    )
    factors = ("parameters", "scalars", "evaluating", "buffers", "default_flags")

    def probes(self, plan: Plan) -> Iterator[Probe]:
        yield Probe(plan.full, "own", default_flags=True)
        yield Probe(plan.full)
        # Padding lanes exist only at odd sizes, and short sums have the tightest tolerance.
        when_small = ("negative", "far_negative", "offset") if plan.traits.reduces else ("negative",)
        for dtype in plan.finest:
            yield from (Probe(shape, values, dtype) for shape in plan.sized for values in _SCALES)
            yield from (Probe(plan.small, values, dtype) for values in when_small)
        base = Probe(plan.battery, dtype=plan.finest[-1])
        yield from (base.but(values=values) for values in ("kinks", "sparse", "ones", "spiked"))
        if plan.traits.rounds:  # A scale that follows the largest value may be finer than the kinks are.
            yield base.but(values="odd")
        yield from (base.but(values=values, parameters=plan.changed) for values in DISCRETE * plan.has_integers)
        if plan.has_borders:  # At the reduced size, another size may happen to equal the length, and then bounds it.
            yield from (base.but(shape=plan.odd, values=values) for values in ("varied", "highest"))
        # A length that is drawn at random may stay within one block.
        yield from (base.but(shape=shape, values="highest") for shape in plan.longer * plan.has_integers)
        for values in _RUNS * plan.has_masks:  # A whole block is masked only where the row is longer than it.
            yield from (base.but(shape=shape, values=values) for shape in (plan.battery, *plan.longer[-1:]))
        if len(plan.sources) > 1 or plan.has_parameters:  # The first input no longer drowns what is added to it.
            yield base.but(values="first_small", parameters=plan.changed)
        if len(plan.sources) > 1:
            yield from (base.but(values=values) for values in _UNEQUAL)
        if plan.traits.epilogue:
            yield base.but(values="coarse", parameters="coarse" if plan.has_parameters else "own")
        if plan.has_parameters:
            yield from (base.but(parameters=kind) for kind in ("scaled", "wide", "negated"))
            yield base.but(values="zero", parameters="wide")
            # Weights in fp16 have TF32's precision, and not its range. And a later norm's eps shows only here.
            if plan.traits.products or plan.traits.reduces:
                yield base.but(parameters="tiny")
        for values in ("signed", *["varied"] * plan.has_integers):
            yield from (base.but(values=values, scalars=scalars, parameters=plan.changed) for scalars in plan.scalars)
        yield from (base.but(scalars=scalars, parameters=plan.changed) for scalars in plan.extremes)
        if plan.call_scalars:  # Other constructor arguments give a new model, which has nothing stale.
            yield from (base, base.but(scalars=plan.call_scalars))
        for shape in plan.longer * plan.traits.recurs:  # Only a slow decay shows that old steps were dropped.
            yield from (base.but(shape=shape, scalars=scalars) for scalars in plan.scalars)
        if plan.has_buffers:
            stateful = base.but(parameters=plan.changed, buffers=True)
            yield from (stateful.but(shape=shape) for shape in (plan.battery, plan.small))
            yield from (stateful.but(scalars=scalars) for scalars in plan.scalars)
            yield from (stateful.but(evaluating=True), stateful.but(parameters="reset"))
        if plan.has_parameters and plan.training:  # Two in a row, for a copy that is kept in eval mode alone.
            yield from (base.but(parameters=kind, evaluating=True) for kind in ("scaled", "wide"))
        for shape in (plan.full, *plan.declared):  # A timed shape must not have a sloppier path of its own.
            yield from (Probe(shape, values) for values in ("large", "patched", "spiked"))
            yield Probe(shape, "offset", parameters=plan.changed)
        yield from (Probe(shape, "small") for shape in plan.declared)

    def advise(self, seen: Observation, plan: Plan) -> str:
        probe = seen.probe
        causes = {
            "Follow self.training, as the reference does.": probe.evaluating,
            "Update the buffers that the reference updates.": probe.buffers,
            "Be right for other values of every scalar and constructor argument.": probe.scalars,
            "Keep the parameters in their own dtype, and each eps as it is.": probe.parameters == "tiny",
            "Use every parameter, whatever its values, and read it anew in each call.": probe.parameters != "own",
            "Read the borders: sequences differ in length.": plan.has_borders and probe.values in DISCRETE,
            "Read every mask, length and index: they may be anything in their range.": probe.values in DISCRETE,
            "A mask may hide whole blocks, the first one too.": probe.values in _RUNS,
            "Match the reference exactly at zero, at thresholds and at halves.": probe.values in _KINKS,
            "Only the product may use TF32: compute what follows it as the reference does.": probe.values == "coarse",
        }
        return next((advice for advice, found in causes.items() if found), self.advice)
