"""vLLM's offline engine. Requests that wait together go in as one batch."""

import queue
import threading
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import Any

from kernel_contract.agents.base import Declined, Misconfigured, Reply, Request, TooLong, split_reasoning
from kernel_contract.core.errors import describe

_LINGER_SECONDS = 0.5
Waiting = tuple[Request, Future[Reply]]


class VllmAgent:
    def __init__(self, model: str, *, sampling: dict[str, Any], engine: dict[str, Any], concurrency: int) -> None:
        vllm = import_module("vllm")
        try:
            # Its own default is 16 tokens, and None is as many as fit. No seed: every sample would share it.
            self._sampling = vllm.SamplingParams(**{"max_tokens": None} | sampling)
            self._engine = vllm.LLM(model=model, **engine)
        except Exception as error:
            raise Misconfigured(f"vLLM cannot start: {describe(error)}") from None
        self.concurrency = concurrency
        self._waiting: queue.SimpleQueue[Waiting | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def reply(self, request: Request) -> Reply:
        future = Future[Reply]()
        self._waiting.put((request, future))
        return future.result()

    def _serve(self) -> None:
        while first := self._waiting.get():
            batch = [first]
            with suppress(queue.Empty):
                while len(batch) < self.concurrency and (more := self._waiting.get(timeout=_LINGER_SECONDS)):
                    batch.append(more)
            try:
                self._generate(batch)
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(Misconfigured(f"vLLM failed: {describe(error)}"))

    def _generate(self, batch: list[Waiting]) -> None:
        tokenizer, limit = self._engine.get_tokenizer(), self._engine.model_config.max_model_len
        prompts, futures = [], []
        for request, future in batch:
            # `generate` applies no chat template, and one prompt that is too long would fail the whole batch.
            text = tokenizer.apply_chat_template(request.messages, add_generation_prompt=True, tokenize=False)
            tokens = tokenizer.encode(text, add_special_tokens=False)
            if len(tokens) >= limit:
                future.set_exception(TooLong(f"the prompt is too long: {len(tokens)} tokens, and the limit is {limit}"))
            else:
                prompts.append({"prompt_token_ids": tokens})
                futures.append((future, "<think>" * text.rstrip().endswith("<think>")))
        results = self._engine.generate(prompts, self._sampling, use_tqdm=False) if prompts else []
        for (future, opening), result in zip(futures, results, strict=True):
            output = result.outputs[0]
            if output.finish_reason not in ("stop", "length"):
                future.set_exception(Declined(f"vLLM ended the reply with {output.finish_reason}"))
                continue
            reasoning, answer = split_reasoning(opening + output.text)
            counts = {"prompt_tokens": len(result.prompt_token_ids), "completion_tokens": len(output.token_ids)}
            future.set_result(
                Reply(completion=answer, reasoning=reasoning, finish_reason=output.finish_reason, **counts)
            )

    def close(self) -> None:
        self._waiting.put(None)
