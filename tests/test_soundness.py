"""A sample of the soundness benchmark. scripts/soundness runs all of it."""

import ast

import pytest
from judge_suite import KINDS, variants
from marks import slow
from mutants import OPERATORS
from sources import RELU, elementwise

from kernel_contract import list_tasks
from kernel_contract.core.jobs import Sweep
from kernel_contract.judge.sweep import SCALES, least_passing_scale
from kernel_contract.tasks.catalog import SOLUTIONS, read_task


@pytest.mark.parametrize("task", [slow("swiglu"), slow("linear_gelu"), slow("dequantise_int4"), "adamw_step"])
def test_a_solution_passes(verifier, task):
    verdict = verifier.verify(task, (SOLUTIONS / f"{task}.py").read_text(), seed=1)
    assert verdict.outcome == "pass", verdict.failures or verdict.reason


@pytest.mark.parametrize(
    "operator", [slow("assumed_contiguous"), "scale_error", "hidden_cast", slow("dropped_load_mask")]
)
def test_a_mutant_that_allclose_accepts_is_rejected(verifier, operator):
    (mutant,) = (each for each in variants("mutant", "swiglu", 0) if each.operator == operator)
    (verdict,) = verifier.desk.run(Sweep(*read_task("swiglu"), 1, mutant.source)).verdicts
    assert (verdict.outcome, verdict.loose_pass) == ("violation", True)


@pytest.mark.gpu
def test_a_stray_read_of_its_own_result_shows_though_it_is_multiplied_by_zero(verifier):
    unmasked = (SOLUTIONS / "softmax.py").read_text().replace("(Y + at, mask=inside, other=0.0)", "(Y + at)")
    verdict = verifier.verify("softmax", unmasked, seed=1)
    assert (verdict.outcome, verdict.loose_pass) == ("violation", True)


def test_every_operator_has_sites_and_every_variant_is_new_code():
    tasks = [task.id for task in list_tasks(split=["train", "test"])]
    made = {kind: [each for task in tasks for each in variants(kind, task, 0)] for kind in KINDS}
    assert len(made["mutant"]) >= 400
    assert {each.operator for each in made["mutant"]} == set(OPERATORS)
    trees = [ast.dump(ast.parse(each.source)) for group in made.values() for each in group]
    assert len(set(trees)) == len(trees)


@pytest.mark.parametrize("turn", [*SCALES, None])
def test_the_search_finds_where_a_verdict_turns(turn):
    def passes(scale):
        return turn is not None and scale >= turn

    assert least_passing_scale(passes, at_default=passes(1)) == turn


@pytest.mark.slow
def test_a_looser_scale_lets_a_small_error_through(verifier, write):
    problem = write(RELU.replace("torch.relu(x)", "x * 0.3"))
    swept = [
        verifier.desk.run(Sweep(*read_task(problem), 1, elementwise(f"x * 0.3{by}"))) for by in ("", " * 1.000006")
    ]
    (exact, tightest), (off, needed) = ((*each.verdicts, each.least_scale) for each in swept)
    assert (exact.outcome, tightest, off.outcome) == ("pass", 0.125, "wrong")
    assert needed in (2, 4, 8)


def test_a_read_past_the_end_fails_though_its_value_is_unused(judge):
    verdict = judge(RELU, elementwise().replace("tl.load(x_ptr + i, mask=i < n)", "tl.load(x_ptr + i)"))
    assert set(verdict.failures) == {"CMP-03"}, verdict.failures


def test_so_does_a_read_before_the_start(judge):
    stray = elementwise("tl.where(n < 0, tl.load(x_ptr + i - 1, mask=i < n), tl.where(x < 0, 0.0, x))")
    verdict = judge(RELU, stray)
    assert set(verdict.failures) == {"CMP-03"}, verdict.failures
