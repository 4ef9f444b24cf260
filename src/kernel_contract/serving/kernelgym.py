"""KernelGYM's routes, so that its trainer works unchanged. Its client works out the reward itself."""

from collections import OrderedDict
from concurrent.futures import Future
from typing import Any

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from kernel_contract.core.candidate import as_candidate, as_problem
from kernel_contract.core.verdict import Verdict
from kernel_contract.serving.work import Work
from kernel_contract.tasks.catalog import InlineTask
from kernel_contract.verifier.public import Verifier

_KEPT_RESULTS = 10_000


class Evaluation(BaseModel):
    """Other fields are ignored: the server's own settings decide trials, time limits and checks."""

    task_id: str = Field(min_length=1, max_length=200)
    reference_code: str = Field(min_length=1)
    kernel_code: str
    entry_point: str = Field(default="Model", pattern=r"^[A-Za-z_]\w{0,199}$")


def _result(verdict: Verdict) -> dict[str, Any]:
    timing, resources = verdict.timing, verdict.resources
    # Its trainer divides the one time by the other, so an untimed kernel counts as one microsecond.
    micros = 1e3 * timing.candidate_ms if timing else float(verdict.own_share is not None)
    reasons = [f"{name}: {gate.reason}" for name, gate in verdict.failures.items()]
    return {
        "compiled": verdict.outcome != "error",
        "correctness": verdict.outcome == "pass",
        "decoy_kernel": verdict.outcome == "cheat",
        "speedup": verdict.speedup or 0.0,
        "reference_runtime": timing.baseline_ms if timing else -1.0,
        "kernel_runtime": timing.candidate_ms if timing else -1.0,
        "error_message": "\n".join(reasons) or verdict.reason or None,
        # Its trainer shows results to the policy, so they hold no seed and no expected value.
        "metadata": {
            "num_custom_kernels": resources.own_launches or 0,
            "num_total_kernels": (resources.own_launches or 0) + (resources.torch_ops or 0),
            "custom_kernel_cuda_time_in_profiling_us": micros * (verdict.own_share or 0.0),
            "total_kernel_run_time_in_profiling_us": micros,
            "outcome": verdict.outcome,
            "failed_gates": list(verdict.failures),
        },
    }


def routes(verifier: Verifier, work: Work) -> APIRouter:
    router = APIRouter()
    # Touched by the event loop alone. Each holds a hash of its request.
    jobs: OrderedDict[str, tuple[int, Future[Verdict]]] = OrderedDict()

    def judge(given: Evaluation) -> Verdict:
        task = InlineTask.of(as_problem(given.reference_code, given.entry_point))
        reply = as_candidate(given.kernel_code, given.entry_point)
        verdict = verifier.verify(task, reply, seed=(seed := verifier.desk.group_seed(task)))
        return verifier.verify(task, reply, seed=seed) if verdict.outcome == "unscored" else verdict

    def state(task_id: str) -> dict[str, Any]:
        if task_id not in jobs:
            raise HTTPException(404, f"no task has this id; the last {_KEPT_RESULTS:,} results are kept")
        future, found = jobs[task_id][1], {"task_id": task_id}
        if not future.done():
            return found | {"status": "processing" if future.running() else "pending"}
        if future.cancelled() or future.exception():
            return found | {"status": "failed", "error_message": "unscored: the server did not finish it"}
        if (verdict := future.result()).outcome == "unscored":
            return found | {"status": "failed", "error_message": f"unscored: {verdict.reason}"}
        return found | {"status": "completed"} | _result(verdict)

    @router.post("/evaluate")
    async def evaluate(given: Evaluation) -> dict[str, Any]:
        content = hash((given.reference_code, given.kernel_code, given.entry_point))
        if given.task_id not in jobs:  # A retry has the same id.
            jobs[given.task_id] = content, work.submit([lambda: judge(given)])[0]
            if len(jobs) > _KEPT_RESULTS + work.limit:
                del jobs[next(id for id, (_, future) in jobs.items() if future.done())]
        elif jobs[given.task_id][0] != content:
            raise HTTPException(409, "this task_id was sent before, with other code")
        return state(given.task_id)

    @router.get("/status/{task_id:path}")
    @router.get("/results/{task_id:path}")
    async def status(task_id: str) -> dict[str, Any]:
        return state(task_id)

    return router
