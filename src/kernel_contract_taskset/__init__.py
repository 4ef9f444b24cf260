"""A taskset for the verifiers library, which loads only top-level packages. Its id is `kernel-contract-taskset`."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from pydantic import Field
from verifiers.v1.harnesses.null import NullHarness

from kernel_contract.env.episode import Rules
from kernel_contract.tracking.breakdown import breakdown
from kernel_contract.trainers.dataset import training_rows
from kernel_contract.trainers.judging import shared_verifier
from kernel_contract.trainers.rollout import Rollout

__all__ = ["ChatHarness", "FeedbackEnv", "KernelContractTaskset"]


class ChatHarness(NullHarness):
    """Replies and no tools. The library's default would give the policy a shell, and with it the solutions."""


class KernelData(vf.TaskData):
    reference: str


class KernelTaskConfig(vf.TaskConfig):
    verifier: dict[str, Any] = Field(default_factory=dict)
    """Arguments of Verifier, or with `url` of RemoteVerifier."""
    max_turns: int = Field(1, ge=1)
    """Replies in an episode. Each but the last is answered with feedback, and the best is paid."""
    stop_on_pass: bool = True
    """If false, the policy goes on after a pass, to make the kernel faster."""


class KernelTask(vf.Task[KernelData, vf.State, KernelTaskConfig]):
    rollout: Rollout | None = None  # Only on the copy that an episode plays.

    async def start(self) -> Rollout:
        rules = Rules(self.config.max_turns, self.config.stop_on_pass)
        return await Rollout.start(self.config.verifier, self.data.reference, rules)

    @vf.reward
    async def contract(self, trace: vf.Trace) -> float:
        rollout, many = self.rollout or await self.start(), self.config.max_turns > 1
        replies = [(message.content or "").strip() for message in trace.assistant_messages] if many else []
        for reply in (replies or [trace.last_reply])[len(rollout.steps) :]:  # All of them, for a stored trace.
            if not rollout.over:
                await rollout.step(reply)
        trace.record_metrics(breakdown([verdict := rollout.verdict]))
        for turn, step in enumerate(rollout.steps if many else [], 1):
            trace.record_metrics({f"turn{turn}/{name}": value for name, value in breakdown([step.verdict]).items()})
        if verdict.reward is None:  # The rollout then has an error and no reward, which is the library's mask.
            raise RuntimeError(f"unscored: {verdict.reason}")
        return verdict.reward


class FeedbackEnv(vf.SingleAgentEnv):
    """The verifier plays the user."""

    async def run(self, task: KernelTask, agents: vf.Agents) -> None:
        if task.config.max_turns == 1:
            await super().run(task, agents)
            return
        task = copy.copy(task)  # A group's episodes are given one object.
        task.rollout = rollout = await task.start()
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn()
            while not (segment.terminated or (step := await rollout.step(segment.last_reply)).last):
                segment = await interaction.turn(step.feedback)


class KernelContractConfig(vf.TasksetConfig):
    tasks: list[str] | None = None
    """Ids, files, folders or packages. The built-in suite by default."""
    split: str = "train"
    dataset: Path | None = None
    """JSON Lines from `kcontract export`, in place of those two."""
    task: KernelTaskConfig = KernelTaskConfig()


class KernelContractTaskset(vf.Taskset[KernelTask, KernelContractConfig]):
    def load(self) -> Iterator[KernelTask]:
        config = self.config
        if config.dataset:
            rows = [json.loads(line) for line in config.dataset.read_text("utf-8").split("\n") if line.strip()]
        else:
            rows = training_rows(shared_verifier(config.task.verifier), "verifiers", config.tasks, split=config.split)
        for row in rows:
            messages = row["prompt"]
            system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
            prompt = messages if len(messages) > 1 else messages[0]["content"]
            data = KernelData(name=row["task"], system_prompt=system, prompt=prompt, reference=row["reference"])
            yield KernelTask(data, config.task)
