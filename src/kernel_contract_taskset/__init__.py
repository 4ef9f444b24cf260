"""A taskset for the verifiers library, which loads only top-level packages. Its id is `kernel-contract-taskset`."""

import asyncio
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from pydantic import Field
from verifiers.v1.harnesses.null import NullHarness

from kernel_contract.env.prompting import as_text
from kernel_contract.tracking.breakdown import breakdown
from kernel_contract.trainers.dataset import training_rows
from kernel_contract.trainers.judging import judge, shared_verifier

__all__ = ["ChatHarness", "KernelContractTaskset"]
# The event loop's own threads are few, and the library needs them.
_waiting = ThreadPoolExecutor(256)


class ChatHarness(NullHarness):
    """One reply and no tools. The library's default would give the policy a shell, and with it the solutions."""


class KernelData(vf.TaskData):
    reference: str


class KernelTaskConfig(vf.TaskConfig):
    verifier: dict[str, Any] = Field(default_factory=dict)
    """Arguments of Verifier, or with `url` of RemoteVerifier."""


class KernelTask(vf.Task[KernelData, vf.State, KernelTaskConfig]):
    @vf.reward
    async def contract(self, trace: vf.Trace) -> float:
        arguments = shared_verifier(self.config.verifier), [self.data.reference], [trace.last_reply]
        (verdict,) = await asyncio.get_running_loop().run_in_executor(_waiting, judge, *arguments)
        trace.record_metrics(breakdown([verdict]))
        if verdict.reward is None:  # The rollout then has an error and no reward, which is the library's mask.
            raise RuntimeError(f"unscored: {verdict.reason}")
        return verdict.reward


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
            data = KernelData(name=row["task"], prompt=as_text(row["prompt"]), reference=row["reference"])
            yield KernelTask(data, config.task)
