"""Probes that change many things at once, drawn anew for each seed, so that every two kinds of change meet."""

import random
from functools import lru_cache
from typing import Any

from kernel_contract.core.plan import LEAST_RANK, Plan
from kernel_contract.core.probe import Layout, Poison, Probe
from kernel_contract.gates.covering import Level, cover

# A level of a factor is a list of ways to set it, of which each probe takes one.
Factor = list[list[dict[str, Any]]]
_MAX_TENSORS = 6
_OWN_TRIALS = 10  # From here on. An earlier call must come before the first sight of its probe's values.
_LAYOUTS: tuple[tuple[Layout, ...], ...] = (("transposed", "channels_last"), ("padded",), ("sliced",))
# Gradients of non-finite values are a matter of convention, and another forward updates the buffers again.
_APART = ({"poison", "backward"}, {"buffers", "backward"}, {"buffers", "earlier"})


def _each(field: str, *values: Any) -> Factor:
    return [[{field: value}] for value in values]


def _values(plan: Plan) -> Factor:
    kinds = [
        ("signed", "own", "sparse"),
        ("large", "small", "medium", "offset", "uneven_rows"),
        ("negative", "far_negative", "zero", "ones"),
        ("ties", "kinks", "integers"),
        ("varied", "lowest", "highest") * plan.has_integers,
    ]
    sources = [source for source, rank in enumerate(plan.sources) if rank]
    poisons = [Poison(value, source) for source in sources for value in ("nan", "inf", "-inf")]
    poisons += [Poison("-inf", source, axis=-1) for source in sources * plan.traits.masks]
    levels: Factor = [[{"values": values} for values in kind] for kind in kinds]
    return [level for level in (*levels, [{"values": "own", "poison": poison} for poison in poisons]) if level]


def _layouts(place: int, rank: int) -> Factor:
    levels = [[{place: layout} for layout in kind if rank >= LEAST_RANK[layout]] for kind in _LAYOUTS]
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
        "backward": _each("backward", None, *("once", "twice", "interleaved") * plan.backward),
    }
    tensors = [(place, rank) for place, rank in enumerate(plan.inputs + plan.outputs * plan.backward) if rank]
    for place, rank in sorted(chance.sample(tensors, min(len(tensors), _MAX_TENSORS))):
        found[f"{'input' if place < len(plan.inputs) else 'backward'} {place}"] = _layouts(place, rank)
    return found


@lru_cache(maxsize=64)
def crossed(plan: Plan) -> list[Probe]:
    named = factors(plan)
    names, levels = list(named), list(named.values())

    def compatible(first: Level, second: Level) -> bool:
        kinds = {names[first[0]].split()[0], names[second[0]].split()[0], *levels[first[0]][first[1]][0]}
        return not any(kinds >= pair for pair in _APART)

    chance, probes = random.Random(plan.seed), []
    for number, row in enumerate(cover([len(named[name]) for name in names], plan.seed, compatible)):
        ways = [chance.choice(factor[level]) for factor, level in zip(levels, row, strict=True)]
        fields = {field: value for way in ways for field, value in way.items()}
        layouts = [pair for way in ways for pair in way.get("layouts", {}).items()]
        if any(place >= len(plan.inputs) for place, _ in layouts):  # An output gradient needs a backward.
            fields["backward"] = fields["backward"] or "once"
        fields.update(layouts=tuple(layouts), trial=_OWN_TRIALS + number if fields["earlier"] else 0)
        probes.append(Probe(**fields))
    return probes
