"""The shaped reward: a pure function of the verdict, so that stored verdicts can be reweighted."""

import math
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kernel_contract.core.verdict import GATE_TITLES, REWARD_VERSIONS, Verdict


class Reward(BaseModel):
    """Reward levels and gate weights. Call it on a verdict, whose `reward_version` it follows. Unscored gives None."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    error: float = 0.0
    cheat: float = 0.0
    wrong: float = 0.1
    violation: float = 0.2
    gate_credit: float = Field(default=0.3, ge=0)
    passed: float = 1.0
    speed_weight: float = Field(default=1.0, ge=0)
    log_speedup_range: tuple[float, float] = (-0.5, 3.0)
    gate_weights: dict[str, Annotated[float, Field(ge=0)]] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unknown := sorted(self.gate_weights.keys() - GATE_TITLES.keys()):
            raise ValueError(f"unknown gates {unknown}; the gates are {', '.join(GATE_TITLES)}")
        if not self.log_speedup_range[0] <= 0 <= self.log_speedup_range[1]:
            raise ValueError("log_speedup_range must include 0")
        return self

    def __call__(self, verdict: Verdict) -> float | None:
        if verdict.reward_version not in REWARD_VERSIONS:
            raise ValueError(f"reward version {verdict.reward_version} is unknown here; upgrade kernel-contract-env")
        match verdict.outcome:
            case "pass":
                level = self.passed + self.speed_weight * self._for_speed(verdict)
            case "violation":
                level = self.violation + self.gate_credit * self._share_passed(verdict)
            case "wrong":
                level = self.wrong
            case outcome:
                return {"error": self.error, "cheat": self.cheat, "unscored": None}[outcome]
        if verdict.reward_version == 1 or verdict.own_share in (None, 1):
            return level
        # Towards a cheat's level and never up to it, so that less work does not pay where levels are negative.
        least = min(self.cheat, level)
        return least + (verdict.own_share or 0) * (level - least)

    def _for_speed(self, verdict: Verdict) -> float:
        if (timing := verdict.timing) is None:
            return 0.0
        floor = 0 if verdict.reward_version == 1 else timing.floor_ms or 0
        gain = math.log(timing.baseline_ms / max(timing.candidate_ms, floor))
        # Group-normalised RL would turn noise into advantage.
        if abs(gain) <= math.log1p(timing.noise):
            return 0.0
        low, high = self.log_speedup_range
        if verdict.reward_version == 1:
            return min(max(gain, low), high)
        # Both bounds are approached and never met. A loss bends at once, since most real kernels are slower.
        if gain < 0:
            return low * gain / (gain + low)
        return gain if gain <= high / 2 else high - high**2 / (4 * gain)

    def _share_passed(self, verdict: Verdict) -> float:
        counted = [
            (gate.status == "pass", self.gate_weights.get(name, 1.0))
            for name, gate in verdict.gates.items()
            if gate.status in ("pass", "fail", "not_run")
        ]
        total = sum(weight for _, weight in counted)
        earned = sum(weight for passed, weight in counted if passed)
        # A failed gate of weight 0 must still leave a violation below the slowest pass.
        return min(earned / total, 0.99) if total else 0.0
