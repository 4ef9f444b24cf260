"""What every agent takes and gives."""

import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from kernel_contract.runs.turns import Messages as Messages
from kernel_contract.runs.turns import Reply as Reply
from kernel_contract.runs.turns import ToolCall as ToolCall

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
