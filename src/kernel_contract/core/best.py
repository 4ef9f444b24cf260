"""The best reward of an episode so far, and what each step is paid."""

from typing import Literal

from kernel_contract.core.verdict import Verdict

Pay = Literal["own", "gain"]
_SAME_SHARE = 0.005


class Best:
    def __init__(self) -> None:
        self.verdict: Verdict | None = None

    @property
    def reward(self) -> float:
        """0 until a step is scored."""
        return self.verdict.reward or 0.0 if self.verdict else 0.0

    def take(self, verdict: Verdict, pay: Pay) -> float | None:
        """Gives the step's pay. The gains of an episode add up to its best reward."""
        if verdict.reward is None:
            return None
        before = self.reward
        if not self.verdict or (verdict.reward > before and not _alike_but_for_noise(verdict, self.verdict)):
            self.verdict = verdict
        return verdict.reward if pay == "own" else self.reward - before


def _alike_but_for_noise(new: Verdict, old: Verdict) -> bool:
    """Or a policy would send one kernel under many names, and keep its luckiest timing."""
    if not (new.timing and old.timing) or abs((new.own_share or 0) - (old.own_share or 0)) > _SAME_SHARE:
        return False
    return new.timing.speedup <= old.timing.speedup * (1 + max(new.timing.noise, old.timing.noise))
