"""A covering array: few rows, in which every two levels of every two factors meet."""

import random
from collections.abc import Collection, Sequence
from itertools import combinations

Level = tuple[int, int]  # A factor, and one of its levels.
_TRIES = 8


def cover(levels: Sequence[int], seed: int, apart: Collection[frozenset[Level]] = ()) -> list[tuple[int, ...]]:
    """`levels` counts each factor's. Level 0 is the ordinary one: it goes with any other, and fills what is left.

    No row has all the levels of a set in `apart`. Such a set has two or more, and no level 0.
    """
    chance = random.Random(seed)
    every = [(factor, level) for factor, count in enumerate(levels) for level in range(count)]
    missing = {(a, b) for a, b in combinations(every, 2) if a[0] != b[0] and frozenset((a, b)) not in apart}
    barred_by = {level: [group - {level} for group in apart if level in group] for level in every}

    def pairs(chosen: list[Level], new: Level) -> list[tuple[Level, Level]]:
        return [(min(old, new), max(old, new)) for old in chosen]

    def attempt(start: tuple[Level, Level]) -> list[Level]:
        chosen = list(start)
        for factor in chance.sample(range(len(levels)), len(levels)):
            if factor not in (start[0][0], start[1][0]):
                others = chance.sample(range(1, levels[factor]), levels[factor] - 1)
                options, taken = [(factor, level) for level in (0, *others)], set(chosen)
                options = [new for new in options if not any(map(taken.issuperset, barred_by[new]))]
                chosen.append(max(options, key=lambda new: len(missing.intersection(pairs(chosen, new)))))
        return sorted(chosen)

    rows = []
    while missing:
        # The two largest factors set the number of rows, so their pairs go first.
        most = max(levels[a[0]] * levels[b[0]] for a, b in missing)
        starts = sorted((a, b) for a, b in missing if levels[a[0]] * levels[b[0]] == most)
        attempts = [attempt(chance.choice(starts)) for _ in range(_TRIES)]
        best = max(attempts, key=lambda row: len(missing.intersection(combinations(row, 2))))
        missing.difference_update(combinations(best, 2))
        rows.append(tuple(level for _, level in best))
    return rows
