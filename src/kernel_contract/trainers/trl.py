"""A reward function for TRL's GRPOTrainer."""

from collections.abc import Callable
from typing import Any

from kernel_contract.tracking.breakdown import breakdown
from kernel_contract.tracking.wandb_log import WandbLog
from kernel_contract.trainers.judging import judge, new_verifier
from kernel_contract.verifier.public import Verifier

__all__ = ["ContractReward"]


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
            raise ValueError("every row needs a column named reference or task; kcontract export writes such rows")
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
