"""The one verifier behind the environment, the command line, the trainers' hooks and the server."""

import os
import secrets
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Self

from kernel_contract.core.brief import Brief
from kernel_contract.core.candidate import check_size
from kernel_contract.core.errors import Refused, Unscorable
from kernel_contract.core.reward import Reward
from kernel_contract.core.settings import Settings
from kernel_contract.core.task_report import Finding, TaskReport
from kernel_contract.core.verdict import REWARD_VERSIONS, BaselineChoice, Profile, Timing, Verdict
from kernel_contract.pool.cache import VerdictCache
from kernel_contract.pool.local import LocalPool, Pool
from kernel_contract.pool.parallel import in_order
from kernel_contract.tasks.catalog import TaskLike, read_task

_CANDIDATES_PER_SEED = 64


class Verifier:
    """Judges up to `jobs` candidates at once, in processes that start on first use and stay warm until `close`.

    It may be shared between threads, forked and pickled. `docs/verifier.md` describes the options.
    """

    def __init__(
        self,
        *,
        device: str = "auto",
        profile: Profile = "contract",
        timeout: float = 120.0,
        baseline: BaselineChoice = "best",
        tf32: bool = True,
        memory_limit_gb: float = 8.0,
        require_confinement: bool = False,
        reward: Reward | None = None,
        reward_version: int = 2,
        jobs: int | None = 1,
        cache: int = 0,
        ray_address: str | None = None,
    ) -> None:
        if jobs is not None and jobs < 1:
            raise ValueError(f"jobs must be at least 1, or None to fill the machine, and is {jobs}")
        if reward_version not in REWARD_VERSIONS:
            raise ValueError(f"reward_version must be 1 or 2, and is {reward_version}")
        if cache < 0:
            raise ValueError(f"cache is a number of verdicts, and is {cache}")
        if ray_address and not find_spec("ray"):
            raise ImportError("ray is not installed; it comes with the extra named ray")
        self._settings = Settings(
            device=device,
            profile=profile,
            timeout=timeout,
            baseline=baseline,
            tf32=tf32,
            memory_limit_gb=memory_limit_gb,
            require_confinement=require_confinement,
        )
        self._reward, self._jobs = Reward.model_validate(reward or {}), jobs
        self._reward_version = reward_version
        self._ray_address, self._local = ray_address, _Local(cache)

    @property
    def _here(self) -> "_Local":
        if self._local.owner != os.getpid():  # Forked. The judges are the parent's.
            self._local = _Local(self._local.cache_size)
        return self._local

    @property
    def _pool(self) -> Pool:
        here = self._here
        with here.lock:
            here.pool = here.pool or self._new_pool()
            return here.pool

    def _new_pool(self) -> Pool:
        if self._ray_address:
            from kernel_contract.pool.cluster import RayPool

            return RayPool(self._settings, None if self._jobs == 1 else self._jobs, self._ray_address)
        return LocalPool(self._settings, self._jobs)

    @property
    def jobs(self) -> int:
        """How many calls of `verify`, from as many threads, are worked on at once."""
        try:
            return self._pool.size
        except Unscorable:  # Each verdict will give the cause.
            return 1

    def verify(self, task: TaskLike, reply: str, *, seed: int | None = None, id: str | None = None) -> Verdict:
        """Judge a model's reply, or bare source, on `task`: a built-in id or a problem file.

        Give a group of rollouts one `seed` and they share inputs and oracle results. Without one, a private seed is
        used that changes every 64 candidates. Failures are verdicts: `error` if the candidate's, `unscored` if not.
        """
        if not isinstance(reply, str):
            raise TypeError(f"the reply must be text, not {type(reply).__name__}")
        seed = self._here.private_seed() if seed is None else int(seed)
        try:
            fields = self._judge(*read_task(task), reply, seed)
        except Unscorable as cause:
            fields = {"outcome": "unscored", "reason": str(cause)}
        return self._verdict(task, seed, fields | {"id": id})

    def verify_batch(
        self, tasks: Sequence[TaskLike], replies: Sequence[str], *, seed: int | None = None
    ) -> list[Verdict]:
        """The verdict of each reply on the task beside it, all under one seed. A repeated pair is judged once."""
        if isinstance(tasks, str) or isinstance(replies, str) or len(tasks) != len(replies):
            raise ValueError("tasks and replies must be lists of the same length")
        seed = secrets.randbits(53) if seed is None else seed
        pairs = list(zip(tasks, replies, strict=True))
        distinct = list(dict.fromkeys(pairs))
        verdicts = in_order(lambda pair: self.verify(*pair, seed=seed), distinct, self.jobs)
        by_pair = dict(zip(distinct, verdicts, strict=True))
        return [by_pair[pair] for pair in pairs]

    def _judge(self, name: str, source: str, reply: str, seed: int) -> dict[str, Any]:
        """The verdict's fields, but for those that the caller knows. Raises Unscorable."""
        try:
            check_size(reply)
        except Refused as refusal:
            return {"outcome": "error", "reason": str(refusal), "loose_pass": False}
        return self._here.cache.get(source, reply, seed, lambda: self._pool.call("verify", name, source, reply, seed))

    def _verdict(self, task: TaskLike, seed: int, fields: dict[str, Any]) -> Verdict:
        known = {"task": os.fspath(task), "seed": seed, "profile": self._settings.profile, "tf32": self._settings.tf32}
        verdict = Verdict(**known | {"reward_version": self._reward_version} | fields)
        return verdict.model_copy(update={"reward": self._reward(verdict)})

    def _brief(self, task: TaskLike) -> Brief:
        brief: Brief = self._pool.call("brief", *read_task(task))
        return brief

    def _check_task(self, task: TaskLike, seed: int) -> TaskReport:
        try:
            fields = self._pool.call("check_task", *read_task(task), seed)
        except Unscorable as cause:
            fields = {"faults": [Finding(kind="broken", detail=str(cause))]}
        return TaskReport(task=os.fspath(task), **fields)

    def _sweep(
        self, task: TaskLike, source: str, seeds: list[int], *, scales: bool = True
    ) -> tuple[list[Verdict], float | None]:
        """For trusted code: its verdict under each seed and, with `scales`, the least tolerance scale that passes."""
        runs, least = self._pool.call("sweep", *read_task(task), source, seeds, scales)
        return [self._verdict(task, seed, fields) for seed, fields in zip(seeds, runs, strict=True)], least

    def _doctor(self) -> dict[str, Any]:
        return dict(self._pool.call("doctor"))

    def _time_reference(self, task: TaskLike) -> Timing:
        """The problem's own model in a candidate's place. Its speedup should read 1."""
        timing: Timing = self._pool.call("time_reference", *read_task(task), self._here.private_seed())
        return timing

    def close(self) -> None:
        """End the judges and their runners, once they are idle. A later call starts new ones."""
        self._close(abort=False)

    def _close(self, *, abort: bool) -> None:
        here = self._here
        with here.lock:
            pool, here.pool = here.pool, None
        if pool:
            pool.close(abort=abort)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._close(abort=kind is not None)


class _Local:
    """What belongs to one process. A pickled copy starts afresh."""

    def __init__(self, cache_size: int) -> None:
        self.cache_size, self.cache = cache_size, VerdictCache(cache_size)
        self.owner, self.lock = os.getpid(), threading.Lock()
        self.pool: Pool | None = None
        self._seed = self._uses = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Local, (self.cache_size,)

    def private_seed(self) -> int:
        with self.lock:
            if self._uses % _CANDIDATES_PER_SEED == 0:
                self._seed = secrets.randbits(53)
            self._uses += 1
            return self._seed
