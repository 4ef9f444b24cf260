"""Probes that change many things at once, drawn anew for each seed, so that every two kinds of change meet."""

import random
from collections import defaultdict
from functools import lru_cache
from itertools import product
from typing import Any

from kernel_contract.core.plan import LEAST_RANK, Plan
from kernel_contract.core.probe import DISCRETE, Backward, Layout, Poison, Probe
from kernel_contract.gates.covering import Level, cover

# A level of a factor is a list of ways to set it, of which each probe takes one.
Factor = list[list[dict[str, Any]]]
_MAX_TENSORS = 6
_OWN_TRIALS = 10  # From here on. An earlier call must come before the first sight of its probe's values.
_LAYOUTS: tuple[tuple[Layout, ...], ...] = (("transposed", "channels_last"), ("padded",), ("sliced",))
_BACKWARDS: tuple[Backward, ...] = ("once", "twice", "interleaved")
# Gradients of non-finite values are a matter of convention, and another forward updates the buffers again.
_APART = (("poison", "backward"), ("buffers", "backward"), ("buffers", "earlier"))
# Each two of these meet. All three at once would compile the backward's kernels anew for nearly every probe.
_COSTLY = ("shape", "dtype", "backward")


def _each(field: str, *values: Any) -> Factor:
    return [[{field: value}] for value in values]


def _values(plan: Plan) -> Factor:
    kinds = [
        ("signed", "own", "sparse"),
        ("large", "small", "medium", "offset", "uneven_rows"),
        ("negative", "far_negative", "zero", "ones"),
        ("ties", "kinks", "integers"),
        DISCRETE * plan.has_integers,
    ]
    sources = [source for source, rank in enumerate(plan.sources) if rank]
    poisons = [Poison(value, source) for source in sources for value in ("nan", "inf", "-inf")]
    poisons += [Poison("-inf", source, axis=-1) for source in sources * plan.traits.masks]
    levels: Factor = [[{"values": values} for values in kind] for kind in kinds]
    return [level for level in (*levels, [{"values": "own", "poison": poison} for poison in poisons]) if level]


def _layouts(place: int, rank: int, allowed: tuple[Layout, ...]) -> Factor:
    levels = [[{place: way} for way in kind if way in allowed and rank >= LEAST_RANK[way]] for kind in _LAYOUTS]
    return [[{}], *([{"layouts": way} for way in level] for level in levels if level)]


def factors(plan: Plan) -> dict[str, Factor]:
    # One of each kind under a seed, since every new pair of shape and dtype costs a compilation.
    chance = random.Random(plan.seed)
    shapes = [plan.battery, plan.small, plan.odd, plan.ones, chance.choice(plan.longer or (plan.battery,))]
    found = {
        "values": _values(plan),
        "shape": _each("shape", *dict.fromkeys(shapes)),
        "dtype": _each("dtype", None, *plan.other_dtypes),
        "parameters": _each("parameters", "own", *("scaled", "wide", "negated") * plan.has_parameters),
        "scalars": _each("scalars", (), *plan.scalars),
        "earlier": _each("earlier", None, "other"),
        "evaluating": _each("evaluating", False, *[True] * plan.training),
        "buffers": _each("buffers", False, *[True] * plan.has_buffers),
        "default_flags": _each("default_flags", False, *[True] * plan.on_gpu),
        "backward": _each("backward", None) + [[{"backward": steps} for steps in _BACKWARDS]] * plan.backward,
    }
    tensors = [(place, rank) for place, rank in enumerate(plan.inputs + plan.outputs * plan.backward) if rank]
    for place, rank in sorted(chance.sample(tensors, min(len(tensors), _MAX_TENSORS))):
        found[f"{'input' if place < len(plan.inputs) else 'backward'} {place}"] = _layouts(place, rank, plan.layouts)
    return found


def _apart(named: dict[str, Factor]) -> set[frozenset[Level]]:
    about: dict[str, list[Level]] = defaultdict(list)
    for place, (name, factor) in enumerate(named.items()):
        for level, ways in list(enumerate(factor))[1:]:
            for kind in {name.split()[0], *ways[0]}:
                about[kind].append((place, level))
    return {frozenset(group) for kinds in (*_APART, _COSTLY) for group in product(*(about[kind] for kind in kinds))}


@lru_cache(maxsize=64)
def crossed(plan: Plan) -> list[Probe]:
    named = factors(plan)
    levels = list(named.values())
    chance, probes = random.Random(plan.seed), []
    for number, row in enumerate(cover(list(map(len, levels)), plan.seed, _apart(named))):
        ways = [chance.choice(factor[level]) for factor, level in zip(levels, row, strict=True)]
        fields = {field: value for way in ways for field, value in way.items()}
        layouts = [pair for way in ways for pair in way.get("layouts", {}).items()]
        if any(place >= len(plan.inputs) for place, _ in layouts):  # An output gradient needs a backward.
            fields["backward"] = fields["backward"] or "once"
        fields.update(layouts=tuple(layouts), trial=_OWN_TRIALS + number if fields["earlier"] else 0)
        probes.append(Probe(**fields))
    return probes
