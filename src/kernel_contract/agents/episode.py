"""One attempt at a task: reply, verdict, feedback, and again. Turns that the folder holds are not repeated."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_contract.agents.base import Agent, Declined, Messages, Outage, Reply, Request, TooLong
from kernel_contract.agents.transcripts import Transcripts, Turn
from kernel_contract.core.contract import Split
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.verdict import Verdict
from kernel_contract.env import text
from kernel_contract.runs.records import Entry
from kernel_contract.runs.writer import Writer
from kernel_contract.verifier.public import Verifier

_CUT_OFF = "the reply was cut off at the token limit"


@dataclass(frozen=True)
class Assignment:
    name: str
    path: Path
    digest: str
    split: Split
    family: str


@dataclass(frozen=True)
class Stage:
    """What the episodes of a run share."""

    model: str
    turns: int
    agent: Agent
    verifier: Verifier
    writer: Writer
    transcripts: Transcripts
    stored: dict[str, int]  # The offset of each verdict from before a resume.
    prompt: Callable[[Path], str]
    record: Callable[[Entry], None]


def turn_id(episode: str | None, number: int) -> str:
    return f"{episode}/turn{number}"


class Episode:
    def __init__(self, stage: Stage, task: Assignment, sample: int) -> None:
        self._stage, self._task, self._sample = stage, task, sample
        self.name = f"{task.name}/{sample}"

    def play(self) -> Entry:
        """Gives the last verdict. An outage is recorded as unscored, and raised."""
        history: Messages = []
        last = None
        for number in range(1, self._stage.turns + 1):
            id = turn_id(self.name, number)
            if id in self._stage.stored:
                entry = self._stage.writer.run.at(self._stage.stored[id])
            else:
                try:
                    turn = self._stage.transcripts.get(id) or self._ask(number, history)
                except Unscorable as cause:
                    return self._without_reply(number, str(cause))
                except Outage as cause:
                    self._without_reply(number, str(cause), kind="outage")
                    raise
                if turn.declined:
                    return last or self._without_reply(number, turn.declined)
                entry = self._judge(turn)
            last = entry
            if entry.outcome in ("pass", "unscored"):
                break
            history += [
                {"role": "assistant", "content": entry.completion or "(no answer)"},
                {"role": "user", "content": text.feedback(entry)},
            ]
        assert last
        return last

    def _ask(self, number: int, history: Messages) -> Turn:
        stage, prompt = self._stage, {"role": "user", "content": self._stage.prompt(self._task.path)}
        declined, reply = None, Reply(completion="")
        # If the whole conversation is too long, the last attempt and its feedback may still fit.
        for kept in [history, history[-2:]][: 1 + (len(history) > 2)]:
            messages = [prompt, *kept]
            try:
                declined, reply = None, stage.agent.reply(Request(messages, self._task.digest, self._sample, number))
                break
            except Declined as cause:
                declined = str(cause)
                if not isinstance(cause, TooLong):
                    break
        turn = Turn(**reply.model_dump(), **self._labels(number), messages=messages, declined=declined)
        stage.transcripts.add(turn)
        return turn

    def _labels(self, number: int) -> dict[str, Any]:
        id = turn_id(self.name, number)
        return {"id": id, "model": self._stage.model, "task": self._task.name, "episode": self.name, "turn": number}

    def _judge(self, turn: Turn) -> Entry:
        verdict = self._stage.verifier.verify(self._task.path, turn.completion, seed=self._stage.writer.manifest.seed)
        changes: dict[str, Any] = {"completion": turn.completion}
        if turn.cut_off:
            changes["notes"] = [*verdict.notes, _CUT_OFF]
            if verdict.outcome == "error":
                changes["reason"] = f"{_CUT_OFF}, and {verdict.reason}"
        return self._record(turn.turn, verdict, changes)

    def _without_reply(self, number: int, cause: str, kind: str = "sample") -> Entry:
        verdict = self._stage.verifier.desk.unjudged(
            self._task.name, self._stage.writer.manifest.seed, "unscored", cause
        )
        return self._record(number, verdict, {"kind": kind})

    def _record(self, number: int, verdict: Verdict, changes: dict[str, Any]) -> Entry:
        task = self._task
        about = {"task_digest": task.digest, "split": task.split, "family": task.family, "origin": f"turn {number}"}
        entry = Entry(**dict(verdict) | self._labels(number) | about | changes)
        self._stage.record(entry)
        return entry
