"""A reward function for verl: `path=pkg://kernel_contract.trainers.verl`, `name=compute_score`."""

import threading
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from kernel_contract.core.candidate import as_candidate, as_problem
from kernel_contract.core.verdict import GATE_TITLES, Verdict
from kernel_contract.trainers.judging import judge, shared_verifier

__all__ = ["compute_score"]
_FROM_VERL = ("reward_router_address", "reward_model_tokenizer")
_recent = deque[tuple[int, float]](maxlen=1024)  # A hash of the task, and the reward.
_lock = threading.Lock()


def plain(value: Any) -> Any:
    return {name: plain(item) for name, item in value.items()} if isinstance(value, Mapping) else value


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: Mapping[str, Any] | None = None, **options: Any
) -> dict[str, float]:
    """`ground_truth` is a task's source, id or path. `reward_kwargs` go to a Verifier, or with `url` a RemoteVerifier.

    A reward function cannot mask a sample. An unscored one gets `scored` = 0 and the mean of the task's recent rewards,
    so that its advantage is about zero.
    """
    verifier = shared_verifier({name: plain(value) for name, value in options.items() if name not in _FROM_VERL})
    entry_point = (extra_info or {}).get("entry_point") or "Model"
    task = as_problem(ground_truth, entry_point)
    (verdict,) = judge(verifier, [task], [as_candidate(solution_str, entry_point)])
    return result(task, verdict)


def result(task: str, verdict: Verdict) -> dict[str, float]:
    with _lock:
        if (score := verdict.reward) is None:
            same_task = [reward for key, reward in _recent if key == hash(task)]
            score = fmean(same_task or [reward for _, reward in _recent] or [0.0])
        else:
            _recent.append((hash(task), score))
    return {"score": score, **figures(verdict)}


def figures(verdict: Verdict) -> dict[str, float]:
    return {
        "scored": float(verdict.reward is not None),
        "acc": float(verdict.outcome == "pass"),
        "loose_pass": float(bool(verdict.loose_pass)),
        "speedup": verdict.speedup or 0.0,
        **{f"fails_{name}": float(name in verdict.failures) for name in GATE_TITLES},
    }
