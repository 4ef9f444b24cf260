"""What a leaderboard needs from one run: each model's tally on each task, and the conditions of the run."""

import re
from collections import Counter, defaultdict
from pathlib import PurePath
from typing import NamedTuple

from kernel_contract.reporting.metrics import Tally
from kernel_contract.runs.folder import Run
from kernel_contract.runs.records import Entry, Planned

# A task in a file of such a name is known by its folder.
_GENERIC_NAME = re.compile("problem|task|model|ref(erence)?")


class _Result(NamedTuple):
    turn: int
    outcome: str
    loose: bool
    speedup: float | None
    over_eager: float | None
    present: bool
    reward: float

    @property
    def standing(self) -> tuple[bool, float, int]:
        """An episode counts as its best pass, or else as its last turn."""
        return self.outcome == "pass", self.reward * (self.outcome == "pass"), self.turn


class RunTallies:
    def __init__(self, run: Run) -> None:
        self.name = run.name
        self.models = defaultdict[str, defaultdict[str, Tally]](lambda: defaultdict(Tally))  # Then by task digest.
        self.gold: set[str] = set()
        self.versions = defaultdict[str, set[str]](set)  # The digests that go by each task's name.
        self.conditions = defaultdict[str, set[str]](set)
        self.without_task = Counter[str]()  # Unscored rows, by model.
        self.timed = False
        self.custom = run.manifest.custom if run.manifest else {}
        episodes: dict[tuple[str, str, str], _Result] = {}
        for entry in run:
            self._note_conditions(entry)
            if entry.outcome == "unscored" and not entry.task_digest:
                self.without_task[entry.model] += 1
                continue
            task = self._task(entry)
            over_eager = entry.speedup_over_eager
            if entry.timing and entry.timing.baseline == "eager":  # Older verdicts have only the one figure.
                over_eager = entry.speedup
            present = entry.kind != "missing"
            result = _Result(
                entry.turn,
                entry.outcome,
                bool(entry.loose_pass),
                entry.speedup,
                over_eager,
                present,
                entry.reward or 0.0,
            )
            if entry.episode is None:
                _add(self.models[entry.model][task], result)
            elif result.standing >= episodes.get(key := (entry.model, task, entry.episode), result).standing:
                episodes[key] = result
        for (model, task, _), result in episodes.items():
            _add(self.models[model][task], result)
        if manifest := run.manifest:
            self.conditions["baseline"].add(manifest.verifier["baseline"])
            if "hardware" in manifest.machine:
                self.conditions["hardware"].add(manifest.machine["hardware"])
            self.timed |= manifest.machine.get("device") == "cuda" and manifest.verifier["baseline"] != "none"
            for planned in manifest.plan:
                tally = self.models[planned.model][self._task(planned)]
                tally.attempts = max(tally.attempts, planned.attempts)

    def _note_conditions(self, entry: Entry) -> None:
        self.timed |= entry.speedup is not None
        for name, value in (
            ("hardware", entry.hardware),
            ("profile", entry.profile),
            ("tf32", entry.tf32),
            ("reward version", entry.reward_version),
            ("verifier version", entry.versions.get("kernel_contract")),
        ):
            if value is not None:
                self.conditions[name].add(str(value))

    def _task(self, given: Entry | Planned) -> str:
        path, task = PurePath(given.task), given.task_digest or given.task
        self.versions[f"{path.parent.name}/{path.stem}" if _GENERIC_NAME.fullmatch(path.stem) else path.stem].add(task)
        if given.split == "gold":
            self.gold.add(task)
        return task


def _add(tally: Tally, result: _Result) -> None:
    tally.attempts += 1
    tally.present += result.present
    tally.passed += result.outcome == "pass"
    tally.loose += result.loose
    tally.unscored += result.outcome == "unscored"
    if result.outcome == "pass" and result.speedup:
        tally.speedups.append(result.speedup)
        tally.over_eager += [result.over_eager] if result.over_eager else []
