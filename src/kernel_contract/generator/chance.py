"""Seeded choices that are the same in every Python, which promises that only for `random()`."""

import random
from collections.abc import Sequence
from typing import TypeVar

Option = TypeVar("Option")


class Chance:
    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed).random

    def of(self, options: Sequence[Option]) -> Option:
        return options[int(self._random() * len(options))]

    def below(self, probability: float) -> bool:
        return self._random() < probability


class _Fork:
    __slots__ = ("left",)

    def __init__(self) -> None:
        self.left: dict[int, _Fork | None] | None = None  # The branches with a path that is still to be taken.


class Paths:
    """Takes each path through a tree of choices once, in a random order. The tree is known only by walking it."""

    def __init__(self, chance: Chance) -> None:
        self._chance, self._at = chance, _Fork()
        self._taken: list[tuple[dict[int, _Fork | None], int]] = []
        self._root = self._at

    def pick(self, options: Sequence[Option]) -> Option:
        if (left := self._at.left) is None:
            left = self._at.left = dict.fromkeys(range(len(options)))
        place = self._chance.of(list(left))
        self._at = left[place] = left[place] or _Fork()
        self._taken.append((left, place))
        return options[place]

    def end(self) -> bool:
        """End this path. True if another is left."""
        taken, self._taken, self._at = self._taken, [], self._root
        for left, place in reversed(taken):
            del left[place]
            if left:
                return True
        return False
