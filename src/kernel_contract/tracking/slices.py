"""Breakdowns by split, and within a split by level, family and turn. The number of their names is bounded."""

import re
from collections import defaultdict
from collections.abc import Hashable

from cachetools import LRUCache

from kernel_contract.core.candidate import digest_of
from kernel_contract.tracking.breakdown import Tally, terms
from kernel_contract.tracking.groups import Spread
from kernel_contract.tracking.labelled import Labelled

_MOST_FAMILIES, _MOST_LEVELS, _MOST_JUDGINGS, _MOST_GROUPS = 48, 8, 8192, 4096
_BRIEF = ("accepted/contract", "accepted/gap", "reward_mean", "speedup_geomean", "own_share_mean")


class Families:
    """The first to be seen get a name in keys, and the rest count as `other`."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def name(self, family: str) -> str:
        if family not in self._names and len(self._names) < _MOST_FAMILIES:
            plain = re.sub(r"[^\w-]", "_", family[:40])  # A tracker would nest at a slash or a dot.
            self._names[family] = plain if plain == family else f"{plain}-{digest_of(family)[:6]}"
        return self._names.get(family, "other")


class Judgings:
    """Samples that share one verdict took a judge's time once."""

    def __init__(self) -> None:
        self._seen = LRUCache[Hashable, bool](_MOST_JUDGINGS)

    def once(self, sample: Labelled) -> Labelled:
        key = sample.task_digest, sample.seed, sample.seconds, sample.queue_seconds
        if sample.seconds and (sample.repeats or self._seen.get(key)):
            return sample.model_copy(update={"seconds": 0.0, "queue_seconds": None})
        self._seen[key] = True
        return sample


class Slices:
    """Each figure's name begins with its slice: `train/`, `train/level2/`, or nothing for all samples together."""

    def __init__(self, families: Families, most_turns: int | None = None) -> None:
        self._families, self._most_turns = families, most_turns
        self._tallies = defaultdict[str, Tally](Tally)
        self._spreads = defaultdict[str, dict[Hashable, Spread]](dict)

    def add(self, sample: Labelled, spread: Spread | None) -> None:
        split, whole = f"{sample.split}/", terms(sample)
        if sample.turn:
            self._tallies[f"{split}turn{_capped(sample.turn, self._most_turns)}/"].add(whole)
        if sample.is_check:
            return
        brief = {name: whole[name] for name in _BRIEF if name in whole}
        parts = {"": whole, split: whole, f"{split}family/{self._families.name(sample.family or 'other')}/": brief}
        if sample.level:
            parts[f"{split}level{_capped(sample.level, _MOST_LEVELS)}/"] = brief
        for prefix, part in parts.items():
            self._tallies[prefix].add(part)
            if spread:
                (spreads := self._spreads[prefix])[spread.group] = spread
                if len(spreads) > _MOST_GROUPS:  # A joined run may never take a step.
                    del spreads[next(iter(spreads))]

    def counts(self) -> dict[str, int]:
        samples = {f"{prefix}count": tally.count for prefix, tally in self._tallies.items()}
        return samples | {f"{prefix}groups/count": len(spreads) for prefix, spreads in self._spreads.items()}

    def figures(self, *, overall: bool = True) -> dict[str, float]:
        found: dict[str, float] = {}
        for prefix, tally in self._tallies.items():
            if prefix or overall:
                found |= {prefix + name: value for name, value in tally.figures().items()}
                if spreads := self._spreads.get(prefix):
                    found[f"{prefix}groups/no_spread"] = sum(each.none for each in spreads.values()) / len(spreads)
                    found[f"{prefix}groups/mixed"] = sum(each.mixed for each in spreads.values()) / len(spreads)
        return found


def _capped(number: int, most: int | None) -> str:
    return f"{most + 1}_up" if most and number > most else str(max(number, 1))
