"""Any OpenAI-compatible chat endpoint."""

import re
import threading
import time
from typing import Any
from urllib.parse import urlsplit

import openai

from kernel_contract.agents.base import Declined, Misconfigured, Outage, Reply, Request, TooLong, split_reasoning
from kernel_contract.core.errors import describe, shorten

_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|max(imum)?[ _]model[ _]len|too (long|large)|too many tokens", re.I
)
_FILTERED = re.compile("content[ _](filter|policy|management)|invalid_prompt", re.I)
_EMPTY_RETRIES = 2
_SHORTEST_SECRET = 8  # Anything shorter is a placeholder, and hiding it would mangle replies.


class OpenAIAgent:
    def __init__(
        self,
        model: str,
        *,
        base_url: str | None,
        key: str | None,
        sampling: dict[str, Any],
        extra: dict[str, Any],
        concurrency: int,
        retries: int,
        timeout: float,
    ) -> None:
        """The client backs off by itself on lost connections, 429 and 5xx, and honours Retry-After."""
        self._client = openai.OpenAI(base_url=base_url, api_key=key or "EMPTY", max_retries=retries, timeout=timeout)
        url = urlsplit(str(self._client.base_url))
        if url.scheme not in ("http", "https") or not url.hostname:
            raise Misconfigured("the base URL must begin with http:// or https://")
        if not key and url.hostname == "api.openai.com":
            raise Misconfigured("no API key: set OPENAI_API_KEY, or give --base-url for a server of your own")
        self._secrets = [secret for secret in (key, url.password) if secret and len(secret) >= _SHORTEST_SECRET]
        self._host = url.netloc.rpartition("@")[2]
        self._model, self._sampling, self._extra = model, sampling, extra
        self.concurrency, self._slots = concurrency, threading.Semaphore(concurrency)

    def reply(self, request: Request) -> Reply:
        for attempt in range(_EMPTY_RETRIES + 1):
            time.sleep(attempt / 2)
            with self._slots:
                reply = self._read(self._ask(request))
            if reply and (reply.completion or reply.reasoning or reply.cut_off):
                return reply
        raise Outage(f"the endpoint gave an empty or unreadable reply {_EMPTY_RETRIES + 1} times")

    def _ask(self, request: Request) -> Any:
        sampling, create = self._sampling, self._client.chat.completions.create
        messages: Any = request.messages
        try:
            return create(model=self._model, messages=messages, extra_body=self._extra, **sampling)
        except openai.APIStatusError as error:
            status, cause = error.status_code, shorten(self._hide(error.message), 400)
        except openai.APIConnectionError as error:
            raise Outage(f"{self._host} cannot be reached: {self._hide(describe(error.__cause__ or error))}") from None
        except (openai.APIError, ValueError):
            return None
        if status == 400 and "max_completion_tokens" in cause and "max_tokens" in sampling and "nsupported" in cause:
            # OpenAI's reasoning models take only the newer name, which some other servers ignore.
            self._sampling = {name.replace("max_", "max_completion_"): value for name, value in sampling.items()}
            return self._ask(request)
        if status == 413 or (status in (400, 422) and _TOO_LONG.search(cause)):
            raise TooLong(f"the prompt is too long: {cause}")
        if status == 400 and _FILTERED.search(cause):
            raise Declined(f"the endpoint filtered the prompt: {cause}")
        kind = Outage if status in (408, 409, 429) or status >= 500 else Misconfigured
        raise kind(f"the endpoint answered {status}: {cause}")

    def _read(self, response: Any) -> Reply | None:
        """The client does not validate, so any part may be absent."""
        try:
            choice = response.choices[0]
            if choice.finish_reason == "content_filter":
                raise Declined("the endpoint filtered the reply")
            if choice.finish_reason in ("error", "abort"):
                return None
            message, usage = choice.message, response.usage
            reasoning, answer = split_reasoning(self._hide(message.content or getattr(message, "refusal", "") or ""))
            apart = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None) or ""
            return Reply(
                completion=answer,
                reasoning=self._hide(apart).encode(errors="replace").decode() + reasoning,
                finish_reason=choice.finish_reason,
                prompt_tokens=getattr(usage, "prompt_tokens", None),
                completion_tokens=getattr(usage, "completion_tokens", None),
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            return None

    def _hide(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def close(self) -> None:
        self._client.close()
