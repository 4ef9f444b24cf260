"""Draws the tasks that still teach: a group whose rewards are all alike has no advantage, and so no gradient."""

import math
import os
import random
import threading
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from cachetools import LRUCache

from kernel_contract.core.mixed import TOLERANCE, is_mixed
from kernel_contract.env import curriculum_file
from kernel_contract.env.curriculum_file import Window
from kernel_contract.tasks.catalog import TaskInfo

_UNSEEN, _LIVE, _FLAT = range(3)  # A live task is mixed, or has too few rewards to tell.
_WINDOW = 16  # Rewards that are kept for a task.
_ENOUGH = 4  # Rewards before a task can be called flat.
_NEWCOMERS = 32  # The newest tasks of a cell, which stand for its unseen ones.
_FLAT_WEIGHT = 0.03
_FEWEST_LIVE = 64  # Fewer live tasks than this get less than half of the draws, or a large set would drill a handful.
_SEEDS = 16384


class Curriculum:
    """Prefers tasks whose recent rewards are mixed. `docs/curriculum.md` describes how it draws.

    `family_share` of the draws are spread evenly over the families. Rewards are mixed if their range is more than
    `tolerance` of the largest magnitude among them.
    """

    def __init__(self, tasks: Iterable[TaskInfo], *, family_share: float = 0.2, tolerance: float = TOLERANCE) -> None:
        self.tasks = tuple({task.id: task for task in tasks}.values())
        if not self.tasks:
            raise ValueError("tasks is empty; give what list_tasks gives")
        if gold := next((task for task in self.tasks if task.split == "gold"), None):
            raise ValueError(f"{gold.id} is a gold task, which is held out from training and never drawn")
        if not 0 < family_share <= 1:
            raise ValueError(f"family_share must be above 0 and at most 1, not {family_share}")
        if not 0 <= tolerance < 1:
            raise ValueError(f"tolerance must be at least 0 and below 1, not {tolerance}")
        self._family_share, self._tolerance, self._lock = family_share, tolerance, threading.Lock()
        self._numbers = {task.id: number for number, task in enumerate(self.tasks)}
        cells: dict[tuple[str | None, int | None], int] = {}
        self._cell_of = [cells.setdefault((task.family, task.level), len(cells)) for task in self.tasks]
        families: dict[str | None, int] = {}
        self._family_of = np.array([families.setdefault(family, len(families)) for family, _ in cells])
        self.families = tuple(families)
        self._restore({})

    def __contains__(self, task: object) -> bool:
        return task in self._numbers

    def draw(self, seed: int | None = None) -> TaskInfo:
        """A recent seed gives the task that it gave before, whatever has been recorded since."""
        with self._lock:
            if seed is None:
                return self._choose(random.Random())
            if seed not in self._drawn:
                self._drawn[seed] = self._choose(random.Random(int(seed)))
            return self._drawn[seed]

    def record(self, task: str, rewards: Iterable[float | None]) -> bool:
        """Take a group's rewards, or some of them, and say whether these are mixed. None and NaN are unscored."""
        if task not in self:
            raise ValueError(f"{task} is not the id of one of this curriculum's tasks")
        new = tuple(None if x is None or not math.isfinite(x) else float(f"{float(x):.6g}") for x in rewards)
        if new:
            with self._lock:
                number = self._numbers[task]
                # Unscored ones take up room, so that a task that has broken goes flat.
                self._place(number, (*self._windows.get(number, ()), *new)[-max(_WINDOW, len(new)) :])
                self._estimate(self._cell_of[number])
        return is_mixed(new, self._tolerance)

    def save(self, path: str | os.PathLike[str]) -> None:
        with self._lock:
            curriculum_file.write(Path(path), self._content())

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Replace what it has learnt with the file's. The tasks may have moved, and there may be more or fewer."""
        self._take(curriculum_file.read(Path(path)), os.fspath(path))
        return self

    def state_dict(self) -> dict[str, Any]:
        """What `save` writes, for a checkpoint that is one object."""
        with self._lock:
            return self._content()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._take(state, "the state")

    def _content(self) -> dict[str, Any]:
        return curriculum_file.content({self.tasks[number].id: window for number, window in self._windows.items()})

    def _take(self, content: Any, origin: str) -> None:
        windows = curriculum_file.windows(content, self._numbers, origin)
        with self._lock:
            self._restore({self._numbers[task]: window for task, window in windows.items()})

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            learnt = {"_windows": dict(self._windows), "_drawn": dict(self._drawn)}
        given = {"family_share": self._family_share, "tolerance": self._tolerance}
        return {"tasks": self.tasks, "options": given, **learnt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Curriculum.__init__(self, state["tasks"], **state["options"])
        self._restore(state["_windows"])
        self._drawn.update(state["_drawn"])

    def _restore(self, windows: dict[int, Window]) -> None:
        """All else follows from the windows and their order, so a loaded curriculum draws as the saved one would."""
        cells = range(len(self._family_of))
        self._windows: dict[int, Window] = {}
        self._mixed: set[int] = set()
        self._drawn = LRUCache[int, TaskInfo](_SEEDS)
        self._newcomers = [deque[int](maxlen=_NEWCOMERS) for _ in cells]
        self._members: list[list[list[int]]] = [[[], [], []] for _ in cells]  # Sorted, for each cell and state.
        for number, cell in enumerate(self._cell_of):
            self._members[cell][_UNSEEN].append(number)
        self._mass = np.zeros((len(cells), 3))
        for number, window in windows.items():
            self._place(number, window)
        for cell in cells:
            self._estimate(cell)

    def _state(self, number: int) -> int:
        if number not in self._windows:
            return _UNSEEN
        return _LIVE if number in self._mixed or len(self._windows[number]) < _ENOUGH else _FLAT

    def _place(self, number: int, window: Window) -> None:
        cell, before = self._cell_of[number], self._state(number)
        self._windows[number] = window
        (self._mixed.add if is_mixed(window, self._tolerance) else self._mixed.discard)(number)
        if before == _UNSEEN:
            self._newcomers[cell].append(number)
        if (after := self._state(number)) != before:
            members = self._members[cell]
            del members[before][bisect_left(members[before], number)]
            insort(members[after], number)

    def _estimate(self, cell: int) -> None:
        # Each task counts once. Counting groups would flatter the cell, since its mixed tasks are drawn again.
        mixed = sum(number in self._mixed for number in self._newcomers[cell])
        flat = sum(self._state(number) == _FLAT for number in self._newcomers[cell])
        weights = max((mixed + 1) / (mixed + flat + 1), _FLAT_WEIGHT), 1, _FLAT_WEIGHT
        self._mass[cell] = [weight * len(each) for weight, each in zip(weights, self._members[cell], strict=True)]

    def _choose(self, generator: random.Random) -> TaskInfo:
        mass = self._mass.copy()
        # Among 100,000 unseen tasks, one that is known to be mixed would otherwise never come again.
        live = mass[:, _LIVE].sum()
        mass[:, _LIVE] *= max((mass.sum() - live) / max(live, _FEWEST_LIVE), 1)
        if generator.random() < self._family_share:
            mass[self._family_of != int(generator.random() * len(self.families))] = 0
        ends = mass.cumsum()
        cell, state = divmod(int(ends.searchsorted(generator.random() * ends[-1], side="right")), 3)
        members = self._members[cell][state]
        return self.tasks[members[int(generator.random() * len(members))]]
