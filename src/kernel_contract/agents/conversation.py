"""A model's side of one episode, with or without tools. Turns that the folder holds are not repeated."""

from contextlib import suppress
from typing import Any

from kernel_contract.agents.base import Agent, Declined, Messages, Outage, Reply, Request, TooLong, Tools
from kernel_contract.agents.stage import Seat
from kernel_contract.agents.toolbox import Offer, Toolbox
from kernel_contract.agents.transcripts import Transcripts
from kernel_contract.core.candidate import extract
from kernel_contract.core.errors import Refused, Unscorable
from kernel_contract.core.verdict import Verdict
from kernel_contract.env.attempt import Attempt
from kernel_contract.env.episode import Episode
from kernel_contract.runs.turns import Turn

_CUT_OFF = "the reply was cut off at the token limit"


class Conversation:
    def __init__(self, seat: Seat, agent: Agent, transcripts: Transcripts) -> None:
        self._seat, self._stage, self._agent, self._transcripts = seat, seat.stage, agent, transcripts
        self._budget, self._rules = seat.stage.course.budget, seat.stage.course.rules
        self._history: list[Messages] = []  # For each turn, the reply and what it was told.

    def play(self) -> Verdict:
        """Gives the verdict that it ends on, or its best pass. An outage is recorded as unscored, and raised."""
        try:
            return self._with_tools(self._budget) if self._budget else self._with_replies()
        except Unscorable as cause:
            return self._without_reply(str(cause))
        except Outage as cause:
            self._without_reply(str(cause), kind="outage")
            raise

    def _with_replies(self) -> Verdict:
        episode = Episode(self._stage.verifier, self._seat.task.path, self._stage.seed, self._rules)
        verdict: Verdict | None = None
        for number in range(1, self._rules.max_turns + 1):
            if stored := self._seat.recall("turn", number):
                step = episode.take(reply := stored.completion, stored)
            elif (turn := self._turn(number)).declined:
                verdict = verdict or self._without_reply(turn.declined)
                break
            else:
                step = episode.take(reply := turn.completion, _with_cut_noted(episode.judge(reply), turn))
                self._seat.keep("turn", number, reply, step.verdict, paid=step.paid, best_reward=episode.best.reward)
            verdict = step.verdict
            if step.last:
                break
            said = {"role": "assistant", "content": reply or "(no answer)"}
            self._history.append([said, {"role": "user", "content": step.feedback}])
        assert verdict
        return next((each for each in episode.verdicts if each.outcome == "pass"), verdict)

    def _with_tools(self, budget: int) -> Verdict:
        seat, task = self._seat, self._seat.task
        attempt = Attempt(self._stage.verifier, task.path, self._stage.seed, budget, seat)
        toolbox = Toolbox({task.name: Offer(attempt, task.family, lambda: self._stage.prompt(task)[-1]["content"])})
        more = f"\n\nThis task's name is `{task.name}`. {attempt.instructions}"
        for number in range(1, self._rules.max_turns + 1):
            if (turn := self._turn(number, more, toolbox.schemas)).declined and number == 1:
                return self._without_reply(turn.declined)
            if not turn.tool_calls:  # Code in a plain reply is its answer.
                with suppress(Refused):
                    extract(turn.completion)
                    attempt.submit(turn.completion)
                break
            answers = [{"role": "tool", "tool_call_id": c.id, "content": toolbox.answer(c)} for c in turn.tool_calls]
            self._history.append([turn.as_message(), *answers])
            if attempt.submission:
                break
        return attempt.finish()

    def _turn(self, number: int, more: str = "", tools: Tools | None = None) -> Turn:
        seat, labels = self._seat, self._seat.labels("turn", number)
        if stored := self._transcripts.get(labels["id"]):
            return stored
        *before, prompt = self._stage.prompt(seat.task)
        opening = [*before, prompt | {"content": prompt["content"] + more}]
        declined, reply, options = None, Reply(completion=""), {"tools": tools} if tools else {}
        # If the whole conversation is too long, the last attempt and its feedback may still fit.
        for kept in [self._history, self._history[-1:]][: 1 + (len(self._history) > 1)]:
            messages: Messages = [*opening, *(message for each in kept for message in each)]
            try:
                declined, reply = (
                    None,
                    self._agent.reply(Request(messages, seat.task.digest, seat.sample, number), **options),
                )
                break
            except Declined as cause:
                declined = str(cause)
                if not isinstance(cause, TooLong):
                    break
        self._transcripts.add(turn := Turn(**reply.model_dump(), **labels, messages=messages, declined=declined))
        return turn

    def _without_reply(self, cause: str, kind: str = "sample") -> Verdict:
        verdict = self._stage.verifier.desk.unjudged(self._seat.task.name, self._stage.seed, "unscored", cause)
        call, number = ("submission", 1) if self._budget else ("turn", len(self._history) + 1)
        self._seat.keep(call, number, "", verdict, kind=kind)
        return verdict


def _with_cut_noted(verdict: Verdict, turn: Turn) -> Verdict:
    if not turn.cut_off:
        return verdict
    reason: dict[str, Any] = {"reason": f"{_CUT_OFF}, and {verdict.reason}"} if verdict.outcome == "error" else {}
    return verdict.model_copy(update={"notes": [*verdict.notes, _CUT_OFF], **reason})
