import math

import pytest
from intervals_hold import simulate

from kernel_contract.reporting.intervals import geometric_mean, mean_over_tasks, paired_change


def test_with_one_sample_a_task_they_are_clopper_and_pearsons():
    perfect, some = mean_over_tasks([1] * 5), mean_over_tasks([1] * 3 + [0] * 7)
    assert (perfect.low, perfect.high) == pytest.approx((0.025 ** (1 / 5), 1), abs=0.02)
    assert (some.low, some.high) == pytest.approx((0.0667, 0.6525), abs=0.02)


@pytest.mark.parametrize("tasks", [1, 5, 100_000])
def test_equal_values_give_a_width_that_shows(tasks):
    found = [mean_over_tasks([value] * tasks) for value in (0, 0.1, 1)]
    for each in (*found, geometric_mean([1] * tasks), paired_change([1] * tasks, [1] * tasks)):
        low, high = map(float, each.interval.strip("[]").split(","))
        assert each.low <= each.value <= each.high and low < high


def test_the_geomean_has_students_interval():
    found = geometric_mean([-2, -1, 0, 1, 2])
    assert math.log(found.high) == pytest.approx(2.776 * math.sqrt((10 + math.log(2) ** 2) / 4 / 5), rel=1e-3)


def test_pairing_finds_what_two_intervals_would_hide():
    before = [0, 0.8] * 30
    after = [value + 0.2 for value in before]
    forth, back = paired_change(before, after), paired_change(after, before)
    assert mean_over_tasks(before).high > mean_over_tasks(after).low and forth.low > 0
    assert (back.value, back.low, back.high) == (-forth.value, -forth.high, -forth.low)


@pytest.mark.parametrize(
    ("tasks", "trials"), [(5, 100), *(pytest.param(n, 2000, marks=pytest.mark.slow) for n in (5, 50, 250))]
)
def test_they_hold_the_truth(tasks, trials):
    figures = simulate(tasks, trials, seed=1)
    assert min(figures["pass@k covered"], figures["Geomean covered"]) >= 0.93 and figures["Equal models parted"] <= 0.06
