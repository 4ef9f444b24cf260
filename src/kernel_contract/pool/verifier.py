"""The one verifier behind the environment and the command line."""

import copy
import os
import secrets
import threading
import time
from typing import Any, Literal, Self

from kernel_contract.core.candidate import check_size
from kernel_contract.core.errors import Refused, Unscorable
from kernel_contract.core.probe import Brief
from kernel_contract.core.reward import Reward
from kernel_contract.core.settings import Settings
from kernel_contract.core.task_report import Finding, TaskReport
from kernel_contract.core.verdict import Profile, Timing, Verdict
from kernel_contract.pool.connection import Connection, JudgeLost
from kernel_contract.tasks.catalog import TaskLike, read_task

_CANDIDATES_PER_SEED = 64


class Verifier:
    """Judges candidates, one at a time, in processes that start on first use and stay warm until `close`.

    It may be shared between threads, forked and pickled. `docs/verifier.md` describes the options.
    """

    def __init__(
        self,
        *,
        device: str = "auto",
        profile: Profile = "contract",
        timeout: float = 120.0,
        baseline: Literal["eager", "compile", "none"] = "eager",
        tf32: bool = True,
        memory_limit_gb: float = 8.0,
        require_confinement: bool = False,
        reward: Reward | None = None,
    ) -> None:
        settings = Settings(
            device=device,
            profile=profile,
            timeout=timeout,
            baseline=baseline,
            tf32=tf32,
            memory_limit_gb=memory_limit_gb,
            require_confinement=require_confinement,
        )
        self.__setstate__((settings, Reward.model_validate(reward or {})))

    def __getstate__(self) -> tuple[Settings, Reward]:
        return self._settings, self._reward

    def __setstate__(self, state: tuple[Settings, Reward]) -> None:
        self._settings, self._reward = state
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._careful: set[str] = set()
        self._seed = self._uses = 0

    def verify(self, task: TaskLike, reply: str, *, seed: int | None = None, id: str | None = None) -> Verdict:
        """Judge a model's reply, or bare source, on `task`: a built-in id or a problem file.

        Give a group of rollouts one `seed` and they share inputs and oracle results. Without one, a private seed is
        used that changes every 64 candidates. Failures are verdicts: `error` if the candidate's, `unscored` if not.
        """
        if not isinstance(reply, str):
            raise TypeError(f"the reply must be text, not {type(reply).__name__}")
        with self._lock:
            started = time.monotonic()
            seed = self._private_seed() if seed is None else int(seed)
            try:
                name, source = read_task(task)
                check_size(reply)
                fields = self._with_care("verify", name, source, reply, seed)
            except Refused as refusal:
                fields = {"outcome": "error", "reason": str(refusal), "loose_pass": False}
            except Unscorable as cause:
                fields = {"outcome": "unscored", "reason": str(cause)}
            if "gates" in fields:  # The candidate ran.
                fields["seconds"] = round(time.monotonic() - started, 3)
        return self._verdict(task, seed, fields | {"id": id})

    def _verdict(self, task: TaskLike, seed: int, fields: dict[str, Any]) -> Verdict:
        settings = self._settings
        verdict = Verdict(task=os.fspath(task), seed=seed, profile=settings.profile, tf32=settings.tf32, **fields)
        return verdict.model_copy(update={"reward": self._reward(verdict)})

    def _with_care(self, method: str, name: str, source: str, *arguments: Any) -> dict[str, Any]:
        try:
            return dict(self._call(method, name, source, *arguments, source in self._careful))
        except JudgeLost:
            # Most often a probe has tripped a device-side assertion in the reference. Try such probes on the CPU first.
            self._careful.add(source)
            return dict(self._call(method, name, source, *arguments, True))

    def _one_of(self, judges: int) -> "Verifier":
        """A copy that expects this many judges on its device."""
        member = copy.copy(self)
        member._settings = self._settings.model_copy(update={"judges": judges})
        return member

    def _private_seed(self) -> int:
        if self._uses % _CANDIDATES_PER_SEED == 0:
            self._seed = secrets.randbits(53)
        self._uses += 1
        return self._seed

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._connection is None or not self._connection.usable:
            self._connection = Connection(self._settings)
        return self._connection.call(method, *arguments)

    def _brief(self, task: TaskLike) -> Brief:
        with self._lock:
            brief: Brief = self._call("brief", *read_task(task))
            return brief

    def _check_task(self, task: TaskLike, seed: int) -> TaskReport:
        with self._lock:
            try:
                fields = self._with_care("check_task", *read_task(task), seed)
            except Unscorable as cause:
                fields = {"faults": [Finding(kind="broken", detail=str(cause))]}
        return TaskReport(task=os.fspath(task), **fields)

    def _sweep(self, task: TaskLike, source: str, seeds: list[int]) -> tuple[list[Verdict], float | None]:
        """For trusted code: its verdict under each seed, and the least tolerance scale at which it passes."""
        with self._lock:
            runs, least = self._call("sweep", *read_task(task), source, seeds)
        return [self._verdict(task, seed, fields) for seed, fields in zip(seeds, runs, strict=True)], least

    def _doctor(self) -> dict[str, Any]:
        with self._lock:
            return dict(self._call("doctor"))

    def _time_reference(self, task: TaskLike) -> Timing:
        """The problem's own model in a candidate's place. Its speedup should read 1."""
        with self._lock:
            timing: Timing = self._call("time_reference", *read_task(task), self._private_seed())
            return timing

    def close(self) -> None:
        """End the judge and its runners. A later call starts new ones."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
