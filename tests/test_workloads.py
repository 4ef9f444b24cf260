"""A task with several shapes is timed at each."""

import pytest
from sources import RELU, RIGHT, elementwise, problem

from kernel_contract import Reward, Verdict
from kernel_contract.core.verdict import Timing
from kernel_contract.judge.workloads import combined, sol_score


def timing(candidate, baseline=4.0, floor=1.0, kind="eager"):
    return Timing(baseline=kind, baseline_ms=baseline, candidate_ms=candidate, floor_ms=floor, noise=0.02, calls=9)


def reward(*timings):
    fields = {"task": "t", "outcome": "pass", "seed": 0, "profile": "contract", "reward_version": 2}
    return Reward()(Verdict(**fields, timing=combined(list(timings))))


def test_each_shape_counts_alike_and_none_is_paid_below_its_floor():
    both = combined([timing(2), timing(800, 400, None, "compile")])
    assert (both.speedup, both.baseline, both.floor_ms, both.calls) == (pytest.approx(1), "compile or eager", None, 18)
    assert reward(timing(0.01), timing(8)) == reward(timing(1), timing(8)) > reward(timing(1), timing(9))


def test_their_score_is_a_half_at_the_baseline_and_one_at_the_floor():
    assert [sol_score([timing(time)]) for time in (0.5, 1, 4, 10)] == [1, 1, 0.5, 0.25]
    assert sol_score([timing(4), timing(12, floor=None)]) == 0.375


@pytest.mark.parametrize(
    "launch", ["apply(x, y)\nif len(x) == 3: y = torch.relu(x)", "y = torch.relu(x) if len(x) == 8 else apply(x, y)"]
)
def test_a_shape_that_is_left_to_a_library_is_not_paid_and_the_others_are(judge, launch):
    verdict = judge(RELU + "\ncontract = {'shapes': [{'rows': 3}]}", elementwise(launch=launch))
    assert (verdict.outcome, verdict.own_share, verdict.library_ops) == ("pass", 0.5, ["relu"])


@pytest.mark.cpu
def test_a_workload_may_set_a_number_that_shapes_nothing(judge):
    top = "rows, cols, most = 8192, 512, 9\ncontract = {'shapes': [{'rows': 3, 'most': 5}]}"
    assert judge(problem("x.relu()", "torch.randn(rows, cols) * most", top=top), RIGHT).outcome == "pass"


@pytest.mark.gpu
def test_a_kernel_that_is_slow_at_one_shape_earns_less(judge):
    task = RELU + "\ncontract = {'shapes': [{'rows': 3}, {'rows': 5}]}"
    even, uneven = judge(task, RIGHT), judge(task, elementwise(before="torch.cuda._sleep(4_000_000 * (len(x) == 3))"))
    assert [each.sizes["rows"] for each in uneven.workloads] == [8, 3, 5]
    assert uneven.workloads[1].timing.candidate_ms > 1
    assert uneven.reward < even.reward and uneven.sol_score < even.sol_score


@pytest.mark.cpu
def test_a_kernel_for_listed_shapes_alone_is_gated_at_a_smaller_one_of_them(judge):
    top = "rows, cols = 480, 256\ncontract = {'shapes': [{'rows': 3}, {'rows': 136}]}"
    candidate = elementwise(before="assert len(x) in (3, 136, 480)").replace("1024", "16384")
    verdict = judge(problem("x.relu()", top=top), candidate)
    assert verdict.notes[0].startswith("all gates ran at a smaller shape that the task lists")
    assert verdict.failures.keys() == {"CMP-03"}


def test_each_listed_shape_gets_non_finite_and_huge_values(judge):
    top = "rows, cols = 4, 32\ncontract = {'shapes': [{'rows': 23}]}"
    sloppy = "tl.where(n == 23 * 32, tl.minimum(tl.maximum(x, 0.0), 65504.0), tl.where(x < 0, 0.0, x))"
    assert judge(problem("x.relu()", top=top), elementwise(sloppy)).failures.keys() == {"EXC-01", "PRC-01"}
