"""An Episode for a trainer's event loop: on its group's seed, judged in threads, with second chances if unscored."""

import asyncio
from typing import Any, Self

from kernel_contract.core.verdict import Verdict
from kernel_contract.env.episode import Episode, Rules, Step
from kernel_contract.tasks.catalog import TaskLike
from kernel_contract.trainers.judging import shared_verifier, waiting, warn_of_unscored


class Rollout:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self.steps: list[Step] = []

    @classmethod
    async def start(cls, options: dict[str, Any], task: TaskLike, rules: Rules) -> Self:
        """Call it before the first reply is generated, so that a group asks for its seed at one time."""

        def episode() -> Episode:
            verifier = shared_verifier(options)
            return Episode(verifier, task, verifier.desk.group_seed(task), rules)

        return cls(await asyncio.wrap_future(waiting.submit(episode)))

    @property
    def over(self) -> bool:
        return bool(self.steps) and self.steps[-1].last

    @property
    def verdict(self) -> Verdict:
        """The one that is paid: the best, unless the episode ended unscored."""
        last, best = self.steps[-1], self._episode.best.verdict
        return best if best and last.paid is not None else last.verdict

    async def step(self, reply: str) -> Step:
        step = await asyncio.wrap_future(waiting.submit(self._episode.step, reply, insist=True))
        warn_of_unscored([step.verdict])
        if any(step.verdict is earlier.verdict for earlier in self.steps):  # A pass that was not judged again.
            step = step._replace(verdict=step.verdict.model_copy(update={"seconds": 0.0, "queue_seconds": None}))
        self.steps.append(step)
        return step
