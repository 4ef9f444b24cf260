"""For TRL's GRPOTrainer: a reward function for one turn, and an environment with tools for many."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kernel_contract.core.errors import BadOption, Unscorable
from kernel_contract.core.verdict import Verdict
from kernel_contract.env.attempt import Attempt, Book, Call
from kernel_contract.env.prompting import Prompting, as_text
from kernel_contract.tracking.labelled import labelled
from kernel_contract.tracking.wandb_log import WandbLog
from kernel_contract.trainers.judging import judge, new_verifier, shared_verifier, waiting
from kernel_contract.trainers.trl_log import from_row, log_batch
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
    one. Gate breakdowns go to the trainer's own log; `log` adds W&B's histograms and tables.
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
        verdicts = judge(self.verifier, given, replies := list(map(_text, completions)))
        samples = [from_row(labelled(verdict, completion=replies[n]), columns, n) for n, verdict in enumerate(verdicts)]
        log_batch(samples, log_metric, self._log)
        if log_extra:
            log_extra("outcome", [verdict.outcome for verdict in verdicts])
            log_extra("failed_gates", [" ".join(verdict.failures) for verdict in verdicts])
        return [verdict.reward for verdict in verdicts]


class _Submitted(Book):
    code = ""

    def keep(self, call: Call, number: int, code: str, verdict: Verdict) -> None:
        if call == "submission":
            self.code = code


class ContractEnvironment:
    """For `environment_factory`. A rollout checks and profiles up to `budget` kernels, and is paid for its submission.

    Keyword arguments go to a Verifier that all rollouts share, or with `url` to a RemoteVerifier. TRL takes every
    public method for a tool, and shows the policy its docstring. With `log`, `log_turns` adds W&B's
    histograms and tables.
    """

    attempt: Attempt

    def __init__(
        self, verifier: Verifier | None = None, *, budget: int = 4, log: WandbLog | None = None, **options: Any
    ) -> None:
        if verifier and options:
            raise ValueError(f"{', '.join(options)} cannot be combined with verifier; set them on the Verifier")
        if budget < 1:
            raise ValueError(f"budget must be at least 1, not {budget}")
        self._verifier, self._budget, self._log = verifier or shared_verifier(options), budget, log
        self._fault: BadOption | None = None

    def reset(self, **row: Any) -> str:
        """Gives what TRL adds to the row's prompt, or the whole prompt if the row has none."""
        if not (task := row.get("reference") or row.get("task")):
            raise ValueError(_NO_TASK)
        self._book = _Submitted()
        self.attempt = Attempt(self._verifier, task, self._verifier.desk.group_seed(task), self._budget, self._book)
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
    ours = {n: each for n, each in enumerate(environments) if isinstance(each, ContractEnvironment)}
    # TRL asks the environments for their rewards one by one.
    finals = dict(zip(ours, waiting.map(lambda each: each.attempt.finish(), ours.values()), strict=True))
    samples = []
    for n, each in ours.items():
        final, checks = from_row(labelled(finals[n], completion=each._book.code), columns, n), each.attempt.checks
        log_metric(f"contract/{final.split}/checks", len(checks.verdicts))
        samples.append(final)
        for turn, check in enumerate(checks.verdicts, 1):
            samples.append(labelled(check, split=final.split, turn=turn, is_check=True))
    log_batch(samples, log_metric, next((each._log for each in ours.values() if each._log), None))
    if log_extra:
        log_extra("outcome", [finals[n].outcome if n in finals else "" for n in range(len(environments))])
    return [None] * len(completions)
