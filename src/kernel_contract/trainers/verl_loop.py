"""An agent loop for verl: the policy replies, reads the feedback and replies again, and is paid for its best reply."""

from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.utils.profiler import simple_timer
from verl.utils.rollout_trace import rollout_trace_op

from kernel_contract.core.candidate import as_candidate, as_problem
from kernel_contract.env.episode import Rules
from kernel_contract.trainers.rollout import Rollout
from kernel_contract.trainers.verl import figures, plain, result

__all__ = ["ContractLoop"]


class ContractLoop(AgentLoopBase):
    """`verifier` holds the options of a Verifier, or with `url` of a RemoteVerifier."""

    def __init__(self, *, max_turns: int, verifier: Mapping[str, Any], stop_on_pass: bool = True, **given: Any) -> None:
        super().__init__(**given)
        self._rules, self._options = Rules(max_turns, stop_on_pass), plain(verifier)

    @rollout_trace_op
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        entry_point = (row.get("extra_info") or {}).get("entry_point") or "Model"
        task = as_problem(row["reward_model"]["ground_truth"], entry_point)
        rollout = await Rollout.start(self._options, task, self._rules)
        messages, request, limit = list(row["raw_prompt"]), uuid4().hex, self.rollout_config.response_length
        tokens = await self.ct_build_initial_tokens(messages)
        mask: list[int] = []  # Over all that follows the prompt: 1 for the policy's tokens, 0 for feedback.
        logprobs: list[float] | None = [] if sampling_params.get("logprobs") else None
        seconds: dict[str, float] = {}
        outputs = []
        while True:
            with simple_timer("generate_sequences", seconds):
                sampling = sampling_params | {"max_tokens": limit - len(mask)}
                output = await self.server_manager.generate(request, prompt_ids=tokens, sampling_params=sampling)
            outputs.append(output)
            said, mask, logprobs = await self.ct_merge_assistant_token(
                tokens, output.token_ids, mask, logprobs, output.log_probs or None
            )
            reply = self.tokenizer.decode(output.token_ids, skip_special_tokens=True)
            with simple_timer("compute_score", seconds):
                step = await rollout.step(as_candidate(reply, entry_point))
            tokens = said.token_ids
            if step.last:
                break
            before = [*messages, {"role": "assistant", "content": reply}]
            messages = [*before, {"role": "user", "content": step.feedback}]
            told, longer, padded = await self.ct_merge_context_msg(before, messages, tokens, mask, logprobs)
            if len(longer) >= limit:
                break
            tokens, mask, logprobs = told.token_ids, longer, padded

        scores, start = self._scores(task, rollout), len(tokens) - len(mask)
        # verl tells a rollout's staleness by the weights of its first and last replies.
        newest = {name: value for name, value in output.extra_fields.items() if name == "max_global_steps"}
        return AgentLoopOutput(
            prompt_ids=tokens[:start],
            response_ids=tokens[start:],
            response_mask=mask if scores["scored"] else [0] * len(mask),
            response_logprobs=logprobs,
            routed_experts=output.routed_experts,
            reward_score=scores["score"],
            num_turns=2 * len(outputs),  # verl counts messages.
            metrics=seconds,
            extra_fields=outputs[0].extra_fields | newest | {"reward_extra_info": scores},
        )

    def _scores(self, task: str, rollout: Rollout) -> dict[str, float | None]:
        """verl needs the same keys from every rollout, and leaves a None out of its means."""
        turns: list[Mapping[str, float | None]] = [figures(step.verdict) for step in rollout.steps]
        turns += [dict.fromkeys(turns[0])] * (self._rules.max_turns - len(turns))
        by_turn = {f"turn{n}/{name}": value for n, turn in enumerate(turns, 1) for name, value in turn.items()}
        return {**result(task, rollout.verdict), "turns": float(len(rollout.steps)), **by_turn}
