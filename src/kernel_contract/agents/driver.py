"""Play every episode of a run. Each has a thread, so some generate while others are judged."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from kernel_contract.agents.base import Agent, Misconfigured, Outage
from kernel_contract.agents.episode import Assignment, Episode, Stage, turn_id
from kernel_contract.agents.transcripts import Transcripts
from kernel_contract.core.candidate import digest_of
from kernel_contract.core.errors import Unscorable
from kernel_contract.env import text
from kernel_contract.runs.records import Entry, Planned, RunError
from kernel_contract.runs.writer import Writer
from kernel_contract.tasks.catalog import read_task
from kernel_contract.tasks.families import classify
from kernel_contract.verifier.parallel import as_finished
from kernel_contract.verifier.public import Verifier

_MOST_OUTAGES_IN_A_ROW = 8


class Watcher(Protocol):
    def start(self, total: int, outcomes: Counter[str]) -> None: ...

    def log(self, entry: Entry) -> None: ...

    def count(self, outcome: str) -> None: ...


@dataclass(frozen=True)
class Course:
    model: str
    tasks: list[str]
    samples: int
    turns: int
    generation: dict[str, Any]  # Options that change what the model writes.
    seed: int | None = None
    retry_unscored: bool = False


@dataclass(frozen=True)
class Ending:
    tokens: tuple[int, int]
    outage: str | None  # If set, some episodes are unfinished.


def run(course: Course, out: Path, new_agent: Callable[[], Agent], verifier: Verifier, watcher: Watcher) -> Ending:
    try:
        sources = {task: read_task(task)[1] for task in course.tasks}
    except Unscorable as cause:
        raise RunError(str(cause)) from None
    digests = {task: digest_of(source) for task, source in sources.items()}
    settings = {"command": "run", "model": course.model, "samples": course.samples, "turns": course.turns}
    settings |= course.generation | {f"task {task}": digest for task, digest in digests.items()}
    with (
        Writer(out, verifier, settings, course.seed) as writer,
        closing(Transcripts(out, forget_declined=course.retry_unscored)) as transcripts,
    ):
        tasks = [
            Assignment(name, writer.keep_task(digests[name], source), digests[name], *classify(source))
            for name, source in sources.items()
        ]
        about = {"model": course.model, "attempts": course.samples}
        writer.begin([Planned(task=task.name, task_digest=task.digest, split=task.split, **about) for task in tasks])
        stored, finished = _resume(writer, transcripts, course)
        owed = [(task, n) for task in tasks for n in range(course.samples) if f"{task.name}/{n}" not in finished]
        watcher.start(len(tasks) * course.samples, Counter(finished.values()))
        outage = None
        if owed:
            with closing(new_agent()) as agent:
                outage = _Driver(course, agent, verifier, writer, transcripts, stored, watcher).play(owed)
        return Ending(transcripts.tokens(), outage)


def _resume(writer: Writer, transcripts: Transcripts, course: Course) -> tuple[dict[str, int], dict[str, str]]:
    """The offset of each stored verdict, and the outcome of each finished episode."""
    again = {
        offset
        for offset, entry in writer.run.located()
        if entry.kind == "outage" or (course.retry_unscored and entry.outcome == "unscored")
    }
    if again:
        writer.drop(again)
    stored: dict[str, int] = {}
    finished: dict[str, str] = {}
    for offset, entry in writer.run.located():
        stored[entry.id or ""] = offset
        following = transcripts.get(turn_id(entry.episode, entry.turn + 1))
        if entry.outcome in ("pass", "unscored") or entry.turn == course.turns or (following and following.declined):
            finished[entry.episode or ""] = entry.outcome
    return stored, finished


class _Driver:
    def __init__(
        self,
        course: Course,
        agent: Agent,
        verifier: Verifier,
        writer: Writer,
        transcripts: Transcripts,
        stored: dict[str, int],
        watcher: Watcher,
    ) -> None:
        self._watcher, self._lock = watcher, threading.Lock()
        self._stopped = self._interrupted = False
        briefing = {task: threading.Lock() for task in writer.path.glob("tasks/*.py")}
        remembered = cache(lambda task: text.prompt(verifier.desk.describe(task)))

        def prompt(task: Path) -> str:
            with briefing[task]:
                return remembered(task)

        self._stage = Stage(
            course.model, course.turns, agent, verifier, writer, transcripts, stored, prompt, self._record
        )

    def _record(self, entry: Entry) -> None:
        with self._lock:
            if not self._interrupted:  # Judges are then ended in mid-call, and their verdicts mean nothing.
                self._stage.writer.append(entry)
                self._watcher.log(entry)

    def _play_one(self, item: tuple[Assignment, int]) -> Entry | Outage:
        try:
            return Episode(self._stage, *item).play()
        except Outage as cause:
            return cause

    def play(self, owed: list[tuple[Assignment, int]]) -> str | None:
        """Gives the cause of the last outage. After several in a row, no more episodes are started."""
        threads, in_a_row, outage = self._stage.agent.concurrency + self._stage.verifier.jobs, 0, None
        try:
            for result in as_finished(self._play_one, (item for item in owed if not self._stopped), threads):
                if isinstance(result, Outage):
                    in_a_row, outage = in_a_row + 1, str(result)
                    self._stopped |= isinstance(result, Misconfigured) or in_a_row >= _MOST_OUTAGES_IN_A_ROW
                else:
                    in_a_row = 0
                self._watcher.count("unscored" if isinstance(result, Outage) else result.outcome)
        finally:
            with self._lock:
                self._interrupted = True
        return outage
