"""What every agent takes and gives."""

import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from kernel_contract.core.verdict import Record

Messages = list[dict[str, Any]]  # As in OpenAI's chat API, with `tool_calls` and the role "tool".
Tools = list[dict[str, Any]]  # Each is {"type": "function", "function": {"name", "description", "parameters"}}.

# Servers share no error code for a prompt that does not fit.
TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|max(imum)?[ _](model|prompt)[ _]len|too many tokens"
    r"|\b(prompt|input|message|request|string)s?\b[^.]{0,40}too (long|large)|input token count|`inputs` (tokens|must)",
    re.I,
)


@dataclass(frozen=True)
class Request:
    messages: Messages
    task_digest: str
    sample: int
    turn: int


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # As the model wrote them, so they may not be JSON.


class Reply(Record):
    completion: str  # Without the reasoning.
    reasoning: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def cut_off(self) -> bool:
        return self.finish_reason == "length"

    def as_message(self) -> dict[str, Any]:
        """For the next request's history, without the reasoning."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.completion} | ({"tool_calls": calls} if calls else {})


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

    def reply(self, request: Request, *, tools: Tools | None = None) -> Reply:
        """Called from many threads. Raises Outage or Declined. `tools` is passed only when tools are in use."""

    def close(self) -> None: ...


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the answer. A chat template may hold the opening tag, and a cut reply lacks the closing one."""
    reasoning, _, answer = storable(text).rpartition("</think>")
    answer, _, unfinished = answer.partition("<think>")
    return (reasoning.replace("<think>", "", 1) + unfinished).strip(), answer.strip()


def storable(text: str) -> str:
    """Without lone surrogates, which JSON can carry and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def new_call_id() -> str:
    """Nine letters and digits, the only form that Mistral's templates take."""
    return secrets.token_hex(5)[:9]


def sendable(messages: Messages) -> Messages:
    """Servers refuse a history in which a call's arguments are no JSON object, so such arguments are put in one."""

    def mended(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(arguments), dict):
                return call
        return call | {"function": call["function"] | {"arguments": json.dumps({"malformed": arguments})}}

    return [
        message | {"tool_calls": [*map(mended, message["tool_calls"])]} if message.get("tool_calls") else message
        for message in messages
    ]
