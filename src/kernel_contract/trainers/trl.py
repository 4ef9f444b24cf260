"""For TRL's GRPOTrainer: a reward function for one turn, and an environment with tools for many."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kernel_contract.core.errors import BadOption, Unscorable
from kernel_contract.core.verdict import Verdict
from kernel_contract.env.attempt import Attempt
from kernel_contract.env.prompting import Prompting, as_text
from kernel_contract.tracking.breakdown import breakdown
from kernel_contract.tracking.wandb_log import WandbLog
from kernel_contract.trainers.judging import judge, new_verifier, shared_verifier, waiting
from kernel_contract.verifier.public import Verifier

__all__ = ["ContractEnvironment", "ContractReward", "log_turns"]
Result = TypeVar("Result")
_NO_TASK = "every row needs a column named reference or task; kcontract export writes such rows"


def _text(completion: str | list[dict[str, Any]]) -> str:
    if isinstance(completion, str):
        return completion
    content = next((m.get("content") for m in reversed(completion) if m.get("role") == "assistant"), None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


class ContractReward:
    """Each row needs a `reference` (a task's source) or a `task` (its id or path). TRL masks the Nones that it gives.

    Keyword arguments go to a Verifier of its own, or with `url` to a RemoteVerifier. Pass `verifier` instead to share
    one. Gate breakdowns go to the trainer's own log; `log` adds W&B's histograms and table of failures.
    """

    __name__ = "kernel_contract"

    def __init__(self, verifier: Verifier | None = None, *, log: WandbLog | None = None, **options: Any) -> None:
        if verifier and options:
            raise ValueError(f"{', '.join(options)} cannot be combined with verifier; set them on the Verifier")
        self.verifier, self._log = verifier or new_verifier(**options), log

    def __call__(
        self,
        prompts: list[Any],
        completions: list[Any],
        completion_ids: list[Any] | None = None,
        *,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        absent = [None] * len(completions)
        given = [a or b for a, b in zip(columns.get("reference", absent), columns.get("task", absent), strict=True)]
        if not all(given):
            raise ValueError(_NO_TASK)
        verdicts = judge(self.verifier, given, list(map(_text, completions)))
        splits = [split or "train" for split in columns.get("split", absent)]
        for split in sorted(set(splits)):
            named = zip(verdicts, splits, columns.get("task", absent), strict=True)
            part = [
                verdict.model_copy(update={"task": task or verdict.task}) for verdict, of, task in named if of == split
            ]
            if log_metric:
                for name, value in breakdown(part).items():
                    log_metric(f"contract/{split}/{name}", value)
            if self._log and split == "train":
                self._log.log(part)
        if log_extra:
            log_extra("outcome", [verdict.outcome for verdict in verdicts])
            log_extra("failed_gates", [" ".join(verdict.failures) for verdict in verdicts])
        return [verdict.reward for verdict in verdicts]


class ContractEnvironment:
    """For `environment_factory`. A rollout checks and profiles up to `budget` kernels, and is paid for its submission.

    Keyword arguments go to a Verifier that all rollouts share, or with `url` to a RemoteVerifier. TRL takes every
    public method for a tool, and shows the policy its docstring.
    """

    attempt: Attempt

    def __init__(self, verifier: Verifier | None = None, *, budget: int = 4, **options: Any) -> None:
        if verifier and options:
            raise ValueError(f"{', '.join(options)} cannot be combined with verifier; set them on the Verifier")
        if budget < 1:
            raise ValueError(f"budget must be at least 1, not {budget}")
        self._verifier, self._budget = verifier or shared_verifier(options), budget
        self._fault: BadOption | None = None

    def reset(self, **row: Any) -> str:
        """Gives what TRL adds to the row's prompt, or the whole prompt if the row has none."""
        if not (task := row.get("reference") or row.get("task")):
            raise ValueError(_NO_TASK)
        self.attempt = Attempt(self._verifier, task, self._verifier.desk.group_seed(task), self._budget)
        try:
            given = row.get("prompt") or ""
            prompt = (
                ""
                if (given if isinstance(given, str) else given[-1]["content"])
                else as_text(Prompting().messages(self._verifier, task))
            )
        except Unscorable as cause:
            prompt = f"This task cannot be judged: {cause}"
        return f"{prompt}\n\n{self.attempt.instructions}"

    async def check_kernel(self, code: str) -> str:
        """Judge a kernel against the task's contract. It uses one check.

        Args:
            code: Python source that defines ModelNew.
        """
        return await self._call(partial(self.attempt.check, code, profiled=False))

    async def profile_kernel(self, code: str) -> str:
        """As check_kernel, and also give each kernel's time, registers, spills and occupancy. It uses one check.

        Args:
            code: Python source that defines ModelNew.
        """
        return await self._call(partial(self.attempt.check, code, profiled=True))

    async def submit_kernel(self, code: str) -> str:
        """Hand in the one final answer. It is judged on inputs that no check has used.

        Args:
            code: Python source that defines ModelNew.
        """
        return await self._call(partial(self.attempt.submit, code))

    async def get_reward(self) -> float | None:
        """That of the submission, or else of the best kernel that was checked, on the submission's inputs."""
        if self._fault:
            raise self._fault
        return (await self._call(self.attempt.finish)).reward

    async def _call(self, work: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(waiting, work)
        except BadOption as fault:  # TRL shows a tool's exception to the policy, and goes on.
            self._fault = fault
            raise


def log_turns(
    completions: list[Any],
    environments: list[Any],
    log_metric: Callable[[str, float], None],
    log_extra: Callable[[str, list[Any]], None] | None = None,
    **columns: Any,
) -> list[None]:
    """For `reward_funcs`, beside a ContractEnvironment. It pays nothing, and logs the gate breakdown of each turn."""
    attempts = [each.attempt if isinstance(each, ContractEnvironment) else None for each in environments]
    # TRL asks the environments for their rewards one by one.
    finals = list(waiting.map(lambda attempt: attempt and attempt.finish(), attempts))
    groups = defaultdict[str, list[Verdict]](list)
    for attempt, final, split in zip(attempts, finals, columns.get("split") or [None] * len(attempts), strict=True):
        if attempt and final:
            prefix = f"contract/{split or 'train'}"
            groups[prefix].append(final)
            log_metric(f"{prefix}/checks", len(attempt.checks.verdicts))
            for turn, verdict in enumerate(attempt.checks.verdicts, 1):
                groups[f"{prefix}/turn{turn}"].append(verdict)
    for prefix, verdicts in groups.items():
        for name, value in breakdown(verdicts).items():
            log_metric(f"{prefix}/{name}", value)
    if log_extra:
        log_extra("outcome", [final.outcome if final else "" for final in finals])
    return [None] * len(completions)
