"""vLLM's offline engine. Requests that wait together go in as one batch."""

import os
import queue
import secrets
import threading
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from kernel_contract.agents.base import (
    TOO_LONG,
    Messages,
    Misconfigured,
    Outage,
    Reply,
    Request,
    ToolCall,
    TooLong,
    Tools,
    new_call_id,
    sendable,
    split_reasoning,
    storable,
)
from kernel_contract.core.errors import describe

_LINGER_SECONDS = 0.5
# vLLM's own limit is 16 tokens, and None is as many as fit. Marks of reasoning and of calls may be special tokens.
_SAMPLING = {"max_tokens": None, "skip_special_tokens": False, "spaces_between_special_tokens": False}


@dataclass(frozen=True)
class _Waiting:
    messages: Messages
    tools: Tools | None
    sample: int
    future: Future[Reply] = field(default_factory=Future)


class VllmAgent:
    def __init__(self, model: str, *, sampling: dict[str, Any], engine: dict[str, Any], concurrency: int) -> None:
        """`engine` holds arguments of `vllm.LLM`, and also `tool_call_parser` and `chat_template_kwargs`."""
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        self._vllm, engine = import_module("vllm"), dict(engine)
        self._sampling, self._seed = _SAMPLING | sampling, engine.pop("seed", None)
        self._tool_parser, self._template = engine.pop("tool_call_parser", None), engine.pop("chat_template_kwargs", {})
        try:
            self._vllm.SamplingParams(**self._sampling)  # Refused before the weights load.
            self._parser = import_module("vllm.parser").ParserManager.get_parser(
                self._tool_parser, engine.get("reasoning_parser"), enable_auto_tools=True
            )
            # Left to its seed of 0, a second or a resumed run would draw the first one's replies again.
            self._engine = self._vllm.LLM(model=model, seed=secrets.randbits(31), **engine)
        except Exception as error:
            raise Misconfigured(f"vLLM cannot start: {describe(error)}") from None
        self.concurrency = concurrency
        self._waiting: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def reply(self, request: Request, *, tools: Tools | None = None) -> Reply:
        if tools and not self._tool_parser:
            raise Misconfigured("""tools need the model's parser, as in --extra '{"tool_call_parser": "hermes"}'""")
        waiting = _Waiting(sendable(request.messages), tools or None, request.sample)
        self._waiting.put(waiting)
        return waiting.future.result()

    def _serve(self) -> None:
        while more := self._waiting.get():
            batch = [more]
            with suppress(queue.Empty):
                while len(batch) < self.concurrency and (more := self._waiting.get(timeout=_LINGER_SECONDS)):
                    batch.append(more)
            try:
                self._generate(batch)
            except Exception as error:
                for waiting in batch:
                    if not waiting.future.done():
                        waiting.future.set_exception(Misconfigured(f"vLLM failed: {describe(error)}"))
            if not more:
                return

    def _generate(self, batch: list[_Waiting]) -> None:
        accepted = [waiting for waiting in batch if self._enqueue(waiting)]
        for waiting, result in zip(accepted, self._engine.wait_for_completion(use_tqdm=False), strict=True):
            try:
                waiting.future.set_result(self._read(waiting, result))
            except Outage as cause:
                waiting.future.set_exception(cause)
            except Exception as error:
                waiting.future.set_exception(Outage(f"vLLM cannot parse the reply: {describe(error)}"))

    def _enqueue(self, waiting: _Waiting) -> bool:
        """One at a time, since `chat` fails a whole batch for one prompt."""
        seed = None if self._seed is None else self._seed + waiting.sample
        try:
            self._engine.enqueue_chat(
                deepcopy(waiting.messages),  # vLLM rewrites calls in place.
                self._vllm.SamplingParams(**{"seed": seed} | self._sampling),
                use_tqdm=False,
                tools=deepcopy(waiting.tools),
                # In 0.23, `LLM` keeps the template that it is given and does not use it.
                chat_template=self._engine.chat_template,
                chat_template_kwargs=self._template,
                tokenization_kwargs={"add_special_tokens": False},  # The template writes them.
            )
        except Exception as error:
            if TOO_LONG.search(str(error)):
                waiting.future.set_exception(TooLong(f"the prompt is too long: {describe(error)}"))
            else:
                waiting.future.set_exception(Misconfigured(f"vLLM refused the prompt: {describe(error)}"))
        return not waiting.future.done()

    def _read(self, waiting: _Waiting, result: Any) -> Reply:
        output, tokenizer = result.outputs[0], self._engine.get_tokenizer()
        if output.finish_reason not in ("stop", "length", "repetition"):
            raise Outage(f"vLLM ended the reply with {output.finish_reason}")
        prompt = tokenizer.decode(result.prompt_token_ids, skip_special_tokens=False)
        if not all(tool["function"]["name"] in prompt for tool in waiting.tools or ()):
            raise Misconfigured("the model's chat template leaves out the tools: give another as chat_template")
        apart, text, calls = self._parse(waiting, result)
        # A template may open the reasoning itself.
        opening = "<think>" * (not apart and prompt.rstrip().endswith("<think>"))
        reasoning, answer = split_reasoning(opening + (text or ""))
        for token in set(output.token_ids):  # Any other special token would break the code, and the next prompt.
            if not tokenizer.decode([token], skip_special_tokens=True):
                answer = answer.replace(tokenizer.decode([token], skip_special_tokens=False).strip(), "")
        return Reply(
            completion=answer.strip(),
            reasoning=storable(apart or "").strip() + reasoning,
            finish_reason="tool_calls" if calls and output.finish_reason == "stop" else output.finish_reason,
            prompt_tokens=len(result.prompt_token_ids),
            completion_tokens=len(output.token_ids),
            tool_calls=tuple(ToolCall(new_call_id(), *map(storable, (c.name, c.arguments))) for c in calls or ()),
        )

    def _parse(self, waiting: _Waiting, result: Any) -> tuple[str | None, str | None, list[Any] | None]:
        """The reasoning, the rest and the calls, by the parsers that `vllm serve` uses."""
        if not self._parser:
            return None, result.outputs[0].text, None
        request = import_module("vllm.entrypoints.openai.chat_completion.protocol").ChatCompletionRequest(
            messages=waiting.messages, tools=waiting.tools, chat_template_kwargs=self._template
        )
        parser = self._parser(self._engine.get_tokenizer(), request.tools, chat_template_kwargs=self._template)
        return parser.parse(result.outputs[0].text, request, enable_auto_tools=bool(waiting.tools))

    def close(self) -> None:
        self._waiting.put(None)
        self._engine.llm_engine.engine_core.shutdown()  # Its process would outlive an interrupted run.
