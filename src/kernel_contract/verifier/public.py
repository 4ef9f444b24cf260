"""The one verifier behind the environment, the command line, the trainers' hooks and the server."""

import secrets
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from operator import itemgetter
from typing import Self

from kernel_contract.core.errors import Unscorable
from kernel_contract.core.own_gate import Gate, pack
from kernel_contract.core.own_reward import RewardLike
from kernel_contract.core.settings import Settings
from kernel_contract.core.verdict import REWARD_VERSIONS, BaselineChoice, Profile, Verdict
from kernel_contract.tasks.catalog import TaskLike
from kernel_contract.verifier.desk import Desk
from kernel_contract.verifier.local_pool import LocalPool
from kernel_contract.verifier.parallel import by_group
from kernel_contract.verifier.pool import Pool


def _new_pool(settings: Settings, jobs: int | None, ray_address: str | None, ray_gpus: int | None) -> Pool:
    if ray_address:
        from kernel_contract.verifier.ray_pool import RayPool

        return RayPool(settings, None if jobs == 1 else jobs, ray_address, ray_gpus or jobs)
    return LocalPool(settings, jobs)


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
        time_accepted: bool = False,
        gates: Iterable[str] | None = None,
        extra_gates: Iterable[Gate | type[Gate] | str] = (),
        reward: RewardLike | None = None,
        reward_version: int = 2,
        jobs: int | None = 1,
        cache: int = 0,
        ray_address: str | None = None,
        ray_gpus: int | None = None,
    ) -> None:
        if jobs is not None and jobs < 1:
            raise ValueError(f"jobs must be at least 1, or None to fill the machine, and is {jobs}")
        if reward_version not in REWARD_VERSIONS:
            raise ValueError(f"reward_version must be 1 or 2, and is {reward_version}")
        if cache < 0:
            raise ValueError(f"cache is a number of verdicts, and is {cache}")
        if ray_gpus is not None and (ray_gpus < 1 or not ray_address):
            raise ValueError(f"ray_gpus must be at least 1 and needs a ray_address, and is {ray_gpus}")
        if ray_address and not find_spec("ray"):
            raise ImportError("ray is not installed; it comes with the extra named ray")
        settings = Settings(
            device=device,
            profile=profile,
            timeout=timeout,
            baseline=baseline,
            tf32=tf32,
            memory_limit_gb=memory_limit_gb,
            require_confinement=require_confinement,
            time_accepted=time_accepted,
            extra_gates=pack(extra_gates),
        )
        new_pool = partial(_new_pool, settings, jobs, ray_address, ray_gpus)
        self.desk = Desk(settings, new_pool, {} if reward is None else reward, reward_version, cache, gates)

    @property
    def jobs(self) -> int:
        """How many calls of `verify`, from as many threads, are worked on at once."""
        try:
            return self.desk.pool.size
        except Unscorable:  # Each verdict will give the cause.
            return 1

    def verify(self, task: TaskLike, reply: str, *, seed: int | None = None, id: str | None = None) -> Verdict:
        """Judge a model's reply, or bare source, on `task`: a built-in id, a problem's file or source, or a definition.

        Give a group of rollouts one `seed` and they share inputs and oracle results. Without one, a private seed is
        used that changes every 64 candidates. Failures are verdicts: `error` if the candidate's, `unscored` if not.
        """
        if not isinstance(reply, str):
            raise TypeError(f"the reply must be text, not {type(reply).__name__}")
        seed = self.desk.private_seed() if seed is None else int(seed)
        if not isinstance(id, str | None):
            raise ValueError(f"the id must be text, not {type(id).__name__}")
        return self.desk.judge(task, reply, seed).verdict.model_copy(update={"id": id})

    def verify_batch(
        self, tasks: Sequence[TaskLike], replies: Sequence[str], *, seed: int | None = None
    ) -> list[Verdict]:
        """The verdict of each reply on the task beside it, all under one seed. A repeated pair is judged once."""
        if isinstance(tasks, str) or isinstance(replies, str) or len(tasks) != len(replies):
            raise ValueError("tasks and replies must be lists of the same length")
        seed = secrets.randbits(53) if seed is None else seed
        pairs = list(zip(tasks, replies, strict=True))
        distinct = list(dict.fromkeys(pairs))
        verdicts = by_group(lambda pair: self.verify(*pair, seed=seed), distinct, self.jobs, itemgetter(0))
        by_pair = dict(zip(distinct, verdicts, strict=True))
        return [by_pair[pair] for pair in pairs]

    def close(self) -> None:
        """End the judges and their runners, once they are idle. A later call starts new ones."""
        self.desk.close(abort=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.desk.close(abort=kind is not None)
