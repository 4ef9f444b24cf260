"""The shaped reward: a pure function of the verdict, so that stored verdicts can be reweighted."""

import math
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kernel_contract.core.verdict import GATE_TITLES, Verdict


class Reward(BaseModel):
    """Reward levels and gate weights. Call it on a verdict; an unscored verdict gives None."""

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
        match verdict.outcome:
            case "pass":
                return self.passed + self.speed_weight * self._log_speedup(verdict)
            case "violation":
                return self.violation + self.gate_credit * self._share_passed(verdict)
            case "unscored":
                return None
            case outcome:
                return {"error": self.error, "cheat": self.cheat, "wrong": self.wrong}[outcome]

    def _log_speedup(self, verdict: Verdict) -> float:
        if verdict.timing is None:
            return 0.0
        gain = math.log(verdict.timing.speedup)
        # Group-normalised RL would turn noise into advantage.
        if abs(gain) <= math.log1p(verdict.timing.noise):
            return 0.0
        low, high = self.log_speedup_range
        return min(max(gain, low), high)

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
