"""Whether a group, the rollouts of one task under one seed, has any spread in reward, and so a gradient."""

from collections.abc import Hashable
from typing import NamedTuple

from cachetools import LRUCache

from kernel_contract.core.mixed import is_mixed
from kernel_contract.tracking.labelled import Labelled

_MOST_ROLLOUTS, _MOST_IN_A_GROUP = 32768, 256


class Spread(NamedTuple):
    group: Hashable
    none: bool
    mixed: bool


class Groups:
    def __init__(self) -> None:
        self._rewards = LRUCache[Hashable, dict[object, float]](_MOST_ROLLOUTS, getsizeof=len)

    def add(self, sample: Labelled) -> Spread | None:
        """That of its group so far, once two rollouts are scored. An episode is one rollout, with its best reward."""
        if sample.reward is None or sample.is_check:
            return None
        group = sample.model, sample.split, sample.task_digest or sample.task, sample.seed
        rewards, rollout = self._rewards.pop(group, {}), sample.episode or object()
        best = max(sample.reward, rewards.get(rollout, sample.reward))
        rewards[rollout] = best if sample.best_reward is None else sample.best_reward
        if len(rewards) > _MOST_IN_A_GROUP:
            del rewards[next(iter(rewards))]
        self._rewards[group] = rewards
        values = rewards.values()
        return Spread(group, min(values) == max(values), is_mixed(values)) if len(values) > 1 else None
