import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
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


def paid(outcome, speedup=None, share=1.0, *, floor_ms=None, reward=None, **statuses):
    made = verdict(outcome, speedup, **statuses)
    timing = made.timing and made.timing.model_copy(update={"floor_ms": floor_ms})
    return (reward or Reward())(made.model_copy(update={"reward_version": 2, "own_share": share, "timing": timing}))


SPEEDUPS = st.floats(-2, 2).map(lambda power: 10**power)
FAILING = st.sets(st.sampled_from([name.replace("-", "") for name in GATE_TITLES]), min_size=1)


@settings(derandomize=True, database=None)
@given(SPEEDUPS, st.floats(1.05, 100), FAILING, st.floats(0, 0.99))
def test_the_ladder_keeps_its_order(speedup, gain, failing, share):
    failed = dict.fromkeys(failing, "fail")
    violation = paid("violation", **failed)
    assert 0 == paid("error") == paid("cheat") < paid("wrong") < violation < 0.5 < paid("pass", speedup)
    assert paid("pass", speedup) < paid("pass", speedup * gain) < 4
    for outcome in ("wrong", "violation", "pass"):
        assert paid(outcome, speedup, share, **failed) == pytest.approx(share * paid(outcome, speedup, **failed))


def test_slow_kernels_still_have_a_slope_to_climb():
    assert paid("pass", 0.2) - paid("pass", 0.1) > 0.02
    assert paid("pass", 2) == pytest.approx(1 + math.log(2))


def test_time_under_the_floor_is_not_paid():
    assert paid("pass", 8, floor_ms=2) == paid("pass", 4) < paid("pass", 8, floor_ms=0.5)


def test_less_work_never_pays_where_levels_are_negative():
    assert paid("wrong", share=0.5, reward=Reward(wrong=-0.5, cheat=-1)) == -0.75
    assert paid("wrong", share=0.5, reward=Reward(wrong=-0.5)) == -0.5


def test_version_1_ignores_the_share_and_an_unknown_version_is_refused():
    assert Reward()(verdict("pass").model_copy(update={"own_share": 0.1})) == 1
    with pytest.raises(ValueError, match="reward version 3"):
        Reward()(verdict("pass").model_copy(update={"reward_version": 3}))
