"""What every agent takes and gives."""

from dataclasses import dataclass
from typing import Protocol

from kernel_contract.core.verdict import Record

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Request:
    messages: Messages
    task_digest: str
    sample: int
    turn: int


class Reply(Record):
    completion: str  # Without the reasoning.
    reasoning: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    @property
    def cut_off(self) -> bool:
        return self.finish_reason == "length"


class Outage(Exception):
    """No reply came, after retries. Asking again later may work."""


class Misconfigured(Outage):
    """No request will work: a wrong key, model or option."""


class Declined(Exception):
    """This request will never get a reply."""


class TooLong(Declined):
    pass


class Agent(Protocol):
    concurrency: int

    def reply(self, request: Request) -> Reply:
        """Called from many threads. Raises Outage or Declined."""

    def close(self) -> None: ...


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the answer. A chat template may hold the opening tag, and a cut reply lacks the closing one."""
    text = text.encode(errors="replace").decode()
    reasoning, _, answer = text.rpartition("</think>")
    answer, _, unfinished = answer.partition("<think>")
    return (reasoning.replace("<think>", "", 1) + unfinished).strip(), answer.strip()
