"""A run folder that episodes are played into: its tasks, and the verdicts that it holds and gets."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kernel_contract.agents.base import storable
from kernel_contract.core.candidate import digest_of
from kernel_contract.core.contract import Split
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.verdict import Verdict
from kernel_contract.env.attempt import Book, Call
from kernel_contract.env.episode import Rules
from kernel_contract.env.prompting import Prompting
from kernel_contract.runs.folder import CHECKS, VERDICTS, record_at
from kernel_contract.runs.journal import Journal
from kernel_contract.runs.records import Entry, Planned, RunError
from kernel_contract.runs.writer import Writer
from kernel_contract.tasks.catalog import read_task
from kernel_contract.tasks.families import classify
from kernel_contract.verifier.public import Verifier


@dataclass(frozen=True)
class Course:
    model: str
    tasks: list[str]
    source: dict[str, Any]  # The command, and the options that change what the model writes.
    samples: int = 1
    rules: Rules = field(default_factory=Rules)
    budget: int | None = None  # Of checks, if there are tools.
    prompting: Prompting = field(default_factory=Prompting)
    seed: int | None = None
    retry_unscored: bool = False

    @property
    def episodes(self) -> dict[str, Any]:
        """How they differ from the default."""
        given = {"stop_on_pass": self.rules.stop_on_pass, "pay": self.rules.pay, "budget": self.budget}
        return {name: value for name, value in given.items() if value != getattr(Rules(), name, None)}


@dataclass(frozen=True)
class Assignment:
    name: str
    path: Path
    digest: str
    split: Split
    family: str
    level: int | None


def _to_redo(course: Course, last_kept: Counter[str | None], entry: Entry) -> bool:
    """Turns that follow a lost one are judged again from their transcripts, so that each episode stays in order."""
    again = entry.kind == "outage" or (course.retry_unscored and entry.outcome == "unscored")
    if again or (not course.budget and entry.turn > last_kept[entry.episode] + 1):
        return True
    last_kept[entry.episode] = entry.turn
    return False


class Stage:
    def __init__(self, course: Course, verifier: Verifier, writer: Writer, tasks: list[Assignment]) -> None:
        self.course, self.verifier, self.writer, self.tasks = course, verifier, writer, tasks
        self.seed = writer.manifest.seed
        self.log: Callable[[Entry], None] = lambda entry: None
        self._stored = writer.resume(Entry, VERDICTS, partial(_to_redo, course, Counter()))
        self._checks = writer.resume(Entry, CHECKS)
        self._journal = Journal(writer.path / CHECKS) if course.budget else None
        self._lock, self._closed = threading.Lock(), False
        self._briefing = {task: threading.Lock() for task in tasks}
        self._prompts: dict[Assignment, list[dict[str, str]]] = {}

    def prompt(self, task: Assignment) -> list[dict[str, str]]:
        with self._briefing[task]:
            if task not in self._prompts:
                self._prompts[task] = self.course.prompting.messages(self.verifier, task.path)
            return self._prompts[task]

    def stored(self, id: str) -> Entry | None:
        """From before this start."""
        if id in self._checks:
            return record_at(Entry, self.writer.path / CHECKS, self._checks[id])
        return self.writer.run.at(self._stored[id]) if id in self._stored else None

    def record(self, entry: Entry, *, is_check: bool = False) -> None:
        with self._lock:
            if self._closed:  # Judges are then ended in mid-call, and their verdicts mean nothing.
                return
            if is_check and self._journal:
                self._journal.append(entry.to_json())
            else:
                self.writer.append(entry)
                self.log(entry)

    def close(self) -> None:
        with self._lock:
            if self._journal and not self._closed:
                self._journal.close()
            self._closed = True


class Seat(Book):
    """One episode's place in the folder."""

    def __init__(self, stage: Stage, task: Assignment, sample: int) -> None:
        self.stage, self.task, self.sample, self.name = stage, task, sample, f"{task.name}/{sample}"

    def labels(self, kind: str, number: int) -> dict[str, Any]:
        id = f"{self.name}/{kind}{number}"
        return {
            "id": id,
            "model": self.stage.course.model,
            "task": self.task.name,
            "episode": self.name,
            "turn": number,
        }

    def recall(self, call: Call | str, number: int) -> Entry | None:
        return self.stage.stored(self.labels(call, number)["id"])

    def keep(self, call: Call | str, number: int, code: str, verdict: Verdict, **more: Any) -> None:
        task = self.task
        about = {"task_digest": task.digest, "split": task.split, "family": task.family, "level": task.level}
        about["origin"] = f"{call} {number}"
        entry = Entry(**dict(verdict) | self.labels(call, number) | about | {"completion": storable(code)} | more)
        self.stage.record(entry, is_check=call == "check")


@contextmanager
def open_stage(course: Course, out: Path, verifier: Verifier) -> Iterator[Stage]:
    try:
        sources = {task: read_task(task)[1] for task in course.tasks}
    except Unscorable as cause:
        raise RunError(str(cause)) from None
    digests = {task: digest_of(source) for task, source in sources.items()}
    settings = {"model": course.model, "samples": course.samples} | course.source
    settings |= {f"task {task}": digest for task, digest in digests.items()}
    with Writer(
        out, verifier, settings, course.seed, custom=course.prompting.custom, episodes=course.episodes
    ) as writer:
        tasks = [
            Assignment(name, writer.keep_task(digests[name], source), digests[name], *classify(source))
            for name, source in sources.items()
        ]
        about = {"model": course.model, "attempts": course.samples}
        writer.begin([Planned(task=task.name, task_digest=task.digest, split=task.split, **about) for task in tasks])
        with closing(Stage(course, verifier, writer, tasks)) as stage:
            yield stage
