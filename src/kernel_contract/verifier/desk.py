"""The inside of a Verifier, which the rest of this package uses. It is no part of the public interface."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernel_contract.core.brief import Brief
from kernel_contract.core.candidate import Candidate, check_size, digest_of
from kernel_contract.core.errors import Refused, Unscorable
from kernel_contract.core.jobs import Answer, CheckTask, Describe, GroupSeed, Job, Judged, Reproduce, Verify, VerifyOwn
from kernel_contract.core.own_gate import subset
from kernel_contract.core.own_reward import OwnReward, RewardLike, as_reward
from kernel_contract.core.probe import Probe
from kernel_contract.core.reward import Reward
from kernel_contract.core.settings import Settings
from kernel_contract.core.task_report import Finding, TaskReport
from kernel_contract.core.verdict import GATE_TITLES, Outcome, Verdict
from kernel_contract.tasks.catalog import TaskLike, as_task, read_task
from kernel_contract.verifier import seeds
from kernel_contract.verifier.cache import VerdictCache
from kernel_contract.verifier.pool import Pool

_CANDIDATES_PER_SEED = 64


class Desk:
    def __init__(
        self,
        settings: Settings,
        new_pool: Callable[[], Pool],
        reward: RewardLike | None,
        reward_version: int,
        cache: int,
        gates: Iterable[str] | None = None,
        *,
        remote: bool = False,
    ) -> None:
        """Without a `reward`, a verdict keeps the one that a server gave it. Likewise for `gates`."""
        self.settings, self.reward_version, self.gates = settings, reward_version, subset(gates)
        self.reward = Reward() if reward is None else as_reward(reward)
        self._new_pool, self._rewards_all, self._local = new_pool, reward is not None, _Local(cache)
        self._remote = remote

    @property
    def weights(self) -> Reward:
        return self.reward if isinstance(self.reward, Reward) else Reward()

    @property
    def custom(self) -> dict[str, str]:
        """What the user has changed, and a run records."""
        found = {f"gate {gate.name}": gate.digest for gate in self.settings.extra_gates}
        if self.gates is not None and len(self.gates) < len(GATE_TITLES):
            found["gates"] = ",".join(self.gates)
        return found | ({"reward": self.reward.digest} if isinstance(self.reward, OwnReward) else {})

    @property
    def _here(self) -> "_Local":
        if self._local.owner != os.getpid():  # Forked. The judges are the parent's.
            self._local = _Local(self._local.cache_size)
        return self._local

    @property
    def pool(self) -> Pool:
        here = self._here
        with here.lock:
            here.pool = here.pool or self._new_pool()
            return here.pool

    def run(self, job: Job[Answer]) -> Answer:
        """Raises Unscorable."""
        return self.pool.run(job)

    def private_seed(self) -> int:
        here = self._here
        with here.lock:
            if here.seed_uses % _CANDIDATES_PER_SEED == 0:
                here.seed = secrets.randbits(53)
            here.seed_uses += 1
            return here.seed

    def group_seed(self, task: TaskLike) -> int:
        try:
            job = GroupSeed(*read_task(task))
        except Unscorable:  # Its verdict will give the cause.
            return self.private_seed()
        with suppress(Unscorable):  # As it will if the server is away. An older server has no seeds.
            if self._remote:
                return self.run(job)
        return seeds.group_seed(job.source)

    def judge(self, task: TaskLike, reply: str | Candidate, seed: int, gates: tuple[str, ...] | None = None) -> Judged:
        task, gates, asked = as_task(task), self.gates if gates is None else gates, time.monotonic()
        try:
            if isinstance(reply, Candidate):
                judged = self.run(VerifyOwn(*read_task(task), seed, "", reply, gates=gates))
            else:
                job = Verify(*read_task(task), seed, reply, gates=gates)
                check_size(reply)
                judged = self._here.cache.get(job, self.run)
        except Refused as refusal:
            return Judged(self.unjudged(task, seed, "error", str(refusal)))
        except Unscorable as cause:
            return Judged(self.unjudged(task, seed, "unscored", str(cause)))
        # With no time of its own, it is from a cache or never ran, and its wait may have been for other work.
        seconds = judged.verdict.seconds
        queued = round(max(time.monotonic() - asked - seconds, 0.0), 6) if seconds else None
        verdict = judged.verdict.model_copy(update={"task": os.fspath(task), "queue_seconds": queued})
        return Judged(self._rewarded(verdict), judged.spent)

    def unjudged(self, task: TaskLike, seed: int, outcome: Outcome, reason: str) -> Verdict:
        """The verdict of a sample that reaches no judge."""
        verdict = Verdict(
            task=os.fspath(task),
            seed=seed,
            outcome=outcome,
            reason=reason,
            loose_pass=None if outcome == "unscored" else False,
            profile=self.settings.profile,
            tf32=self.settings.tf32,
        )
        return self._rewarded(verdict)

    def _rewarded(self, verdict: Verdict) -> Verdict:
        if verdict.reward is None:
            verdict = verdict.model_copy(update={"reward_version": self.reward_version})
        elif not self._rewards_all:
            return verdict
        return verdict.model_copy(update={"reward": self.reward(verdict)})

    def describe(self, task: TaskLike) -> Brief:
        brief = self.run(Describe(*read_task(task)))
        terms = (*brief.own_terms, *(gate.term for gate in self.settings.extra_gates))
        return replace(brief, gates=brief.gates if self.gates is None else self.gates, own_terms=terms)

    def check_task(self, task: TaskLike, seed: int) -> TaskReport:
        try:
            return self.run(CheckTask(*read_task(task), seed)).model_copy(update={"task": os.fspath(task)})
        except Unscorable as cause:
            return TaskReport(task=os.fspath(task), faults=[Finding(kind="broken", detail=str(cause))])

    def reproduce(self, verdict: Verdict, gate: str | None = None, task: TaskLike | None = None) -> bytes:
        """A failed gate's tensors, as `torch.save` writes them. Raises Unscorable."""
        failed = {name: each.counterexample for name, each in verdict.failures.items() if each.counterexample}
        if not (example := failed.get(gate or next(iter(failed), ""))):
            which = f"{gate} has no counterexample" if gate else "the verdict has no counterexample"
            raise Unscorable(f"{which}; the gates that failed are: {', '.join(failed) or 'none'}")
        name, source = read_task(task or verdict.task)
        if digest_of(source) != verdict.task_digest:
            raise Unscorable(f"the task {name} is not the one that was judged, or has changed since")
        try:
            probe = Probe.from_record(example.probe)
        except KeyError:
            raise Unscorable("the verdict is from a release with other probes; judge the candidate again") from None
        return self.run(Reproduce(name, source, verdict.seed, probe))

    def close(self, *, abort: bool) -> None:
        here = self._here
        with here.lock:
            pool, here.pool = here.pool, None
        if pool:
            pool.close(abort=abort)


class _Local:
    """What belongs to one process. A pickled copy starts afresh."""

    def __init__(self, cache_size: int) -> None:
        self.cache_size, self.cache = cache_size, VerdictCache(cache_size)
        self.owner, self.lock = os.getpid(), threading.Lock()
        self.pool: Pool | None = None
        self.seed = self.seed_uses = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Local, (self.cache_size,)
