"""Any function of a verdict as the reward."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from kernel_contract.core import own_code
from kernel_contract.core.errors import BadOption, describe
from kernel_contract.core.reward import Reward
from kernel_contract.core.verdict import Verdict

# Weights, a function, or a function's FILE:NAME.
RewardLike = Reward | Mapping[str, Any] | Callable[[Verdict], float | None] | str


class OwnReward:
    def __init__(self, given: Any) -> None:
        self._function, self.digest = own_code.resolve(given, "the reward")
        if not callable(self._function):
            raise BadOption(f"the reward must be a Reward or a function of a verdict, and is {given!r}")

    def __call__(self, verdict: Verdict) -> float | None:
        """The function sees the default reward in the verdict, and sees no verdict that is unscored.

        Its own fault raises. As `unscored` it would mask the very samples that it fails on.
        """
        if verdict.outcome == "unscored":
            return None
        try:
            value = self._function(verdict.model_copy(update={"reward": Reward()(verdict)}))
        except Exception as error:
            raise BadOption(f"on a verdict of {verdict.outcome}, the reward raised {describe(error)}") from error
        if not isinstance(value, Real) or not math.isfinite(value):
            raise BadOption(f"on a verdict of {verdict.outcome}, the reward gave {value!r}, which is no finite number")
        return float(value)


def as_reward(given: RewardLike) -> Reward | OwnReward:
    if isinstance(given, Reward | Mapping):
        return Reward.model_validate(given)
    return given if isinstance(given, OwnReward) else OwnReward(given)
