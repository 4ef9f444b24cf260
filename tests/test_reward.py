import json
import math

import pytest
from pydantic import ValidationError

from kernel_contract import Reward, Verdict
from kernel_contract.core.verdict import GATE_TITLES, GateResult, Timing


def verdict(outcome, speedup=None, **statuses):
    gates = {name: GateResult(status=statuses.get(name.replace("-", ""), "pass")) for name in GATE_TITLES}
    timing = speedup and Timing(baseline="eager", baseline_ms=speedup, candidate_ms=1, noise=0.02, calls=5)
    return Verdict(task="t", outcome=outcome, gates=gates, timing=timing, seed=0, profile="contract")


@pytest.mark.parametrize(
    ("outcome", "speedup", "reward"),
    [
        ("error", None, 0),
        ("cheat", None, 0),
        ("wrong", None, 0.1),
        ("unscored", None, None),
        ("pass", None, 1),
        ("pass", 1.015, 1),
        ("pass", 0.985, 1),
        ("pass", math.e, 2),
        ("pass", 0.01, 0.5),
        ("pass", 1000, 4),
    ],
)
def test_default_levels(outcome, speedup, reward):
    assert Reward()(verdict(outcome, speedup)) == pytest.approx(reward)


def test_a_violation_earns_the_weighted_share_of_applicable_gates():
    failing = verdict("violation", EXC01="fail", CMP02="not_applicable", RES01="not_checkable")
    assert Reward()(failing) == pytest.approx(0.2 + 0.3 * 9 / 10)
    assert Reward(gate_weights={"EXC-01": 9})(failing) == pytest.approx(0.2 + 0.3 * 9 / 18)
    assert Reward(gate_weights={"EXC-01": 0})(failing) < 0.5


@pytest.mark.parametrize("options", [{"gate_weights": {"EXC-1": 1}}, {"gate_weights": {"EXC-01": -1}}, {"wrogn": 0}])
def test_bad_weights_are_refused(options):
    with pytest.raises(ValidationError):
        Reward(**options)


def test_a_stored_verdict_can_be_reweighted():
    stored = verdict("pass", 2).to_json()
    assert json.loads(stored)["schema"] == 1
    assert Reward(speed_weight=2)(Verdict.model_validate_json(stored)) == pytest.approx(1 + 2 * math.log(2))
    with pytest.raises(ValidationError):
        Verdict.model_validate_json(stored.replace('"schema":1', '"schema":2'))
