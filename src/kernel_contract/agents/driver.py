"""Play every episode of a run. Each has a thread, so some generate while others are judged."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kernel_contract.agents.base import Agent, Misconfigured, Outage
from kernel_contract.agents.conversation import Conversation
from kernel_contract.agents.stage import Course, Seat, Stage, open_stage
from kernel_contract.agents.transcripts import Transcripts
from kernel_contract.core.verdict import Verdict
from kernel_contract.runs.records import Entry
from kernel_contract.verifier.parallel import as_finished
from kernel_contract.verifier.public import Verifier

_MOST_OUTAGES_IN_A_ROW = 8


class Watcher(Protocol):
    def start(self, total: int, outcomes: Counter[str]) -> None: ...

    def log(self, entry: Entry) -> None: ...

    def count(self, outcome: str) -> None: ...


@dataclass(frozen=True)
class Ending:
    tokens: tuple[int, int]
    outage: str | None  # If set, some episodes are unfinished.


def run(course: Course, out: Path, new_agent: Callable[[], Agent], verifier: Verifier, watcher: Watcher) -> Ending:
    with (
        open_stage(course, out, verifier) as stage,
        closing(Transcripts(stage.writer, forget_declined=course.retry_unscored)) as transcripts,
    ):
        stage.log, finished = watcher.log, _finished(stage, transcripts)
        seats = [Seat(stage, task, sample) for task in stage.tasks for sample in range(course.samples)]
        watcher.start(len(seats), Counter(finished.values()))
        outage = None
        if owed := [seat for seat in seats if seat.name not in finished]:
            with closing(new_agent()) as agent, closing(stage):
                outage = _play(owed, agent, transcripts, watcher)
        return Ending(transcripts.tokens(), outage)


def _finished(stage: Stage, transcripts: Transcripts) -> dict[str, str]:
    """The outcome of each such episode."""
    finished, passed = dict[str, str](), set[str]()
    for entry in stage.writer.run:
        name = entry.episode or ""
        passed |= {name} if entry.outcome == "pass" else set()
        following = transcripts.get(f"{name}/turn{entry.turn + 1}")
        ended = stage.course.budget or stage.course.rules.end(entry.outcome, entry.turn)
        if ended or entry.outcome == "unscored" or (following and following.declined):
            finished[name] = "pass" if name in passed else entry.outcome
    return finished


def _play(owed: list[Seat], agent: Agent, transcripts: Transcripts, watcher: Watcher) -> str | None:
    """Gives the cause of the last outage. After several in a row, no more episodes are started."""

    def play(seat: Seat) -> Verdict | Outage:
        try:
            return Conversation(seat, agent, transcripts).play()
        except Outage as cause:
            return cause

    threads, in_a_row, outage, stopped = agent.concurrency + owed[0].stage.verifier.jobs, 0, None, False
    for result in as_finished(play, (seat for seat in owed if not stopped), threads):
        if isinstance(result, Outage):
            in_a_row, outage = in_a_row + 1, str(result)
            stopped |= isinstance(result, Misconfigured) or in_a_row >= _MOST_OUTAGES_IN_A_ROW
        else:
            in_a_row = 0
        watcher.count("unscored" if isinstance(result, Outage) else result.outcome)
    return outage
