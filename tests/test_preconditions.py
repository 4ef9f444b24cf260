"""What a task lets a kernel assume, and what the `deployment` profile lets it refuse."""

import pytest
import torch
from marks import slow
from sources import RIGHT, elementwise, problem

from kernel_contract import Verifier
from kernel_contract.env.prompt import prompt
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task


def relu(contract):
    return problem("x.relu()", top=f"rows, cols = 8, 64\ncontract = {contract}")


def assuming(condition, **options):
    return elementwise(**options).replace("x = x.contiguous()", f"assert {condition}, 'unsupported'")


@pytest.fixture(scope="module")
def deployed(write):
    with Verifier(profile="deployment") as verifier:
        yield lambda candidate, contract="{}": verifier.verify(write(relu(contract)), candidate, seed=1)


def test_declared_preconditions_hold_in_every_probe_and_are_in_the_prompt(judge, verifier):
    source = relu({"multiple_of": {"cols": 16}, "alignment": 64, "layouts": ["contiguous"]})
    verdict = judge(source, assuming("x.shape[1] % 16 == 0 and x.data_ptr() % 64 == 0 and x.is_contiguous()"))
    assert verdict.outcome == "pass", verdict.failures
    assert list(judge(source, assuming("x.shape[1] % 32 == 0")).failures) == ["CMP-03"]
    assert "cols is a multiple of 16 and each input starts at a multiple of 64 bytes" in prompt(
        verifier.desk.describe(source)
    )


def test_a_task_whose_sizes_are_fixed_is_studied_and_gated_at_a_smaller_shape_that_it_lists():
    contract = {"fixed": ["rows", "cols"], "shapes": [{"rows": 2}, {"rows": 16}, {"rows": 1 << 20}]}
    source = problem("x.relu()", top=f"rows, cols = 1 << 30, 64\ncontract = {contract}")
    task = Task(Problem("task", source), torch.device("cpu"), "contract")
    plan = task.plan((), task.battery)
    assert {task.modest, plan.battery, plan.small, plan.odd, plan.ones} == {(("rows", 16),)}


@pytest.mark.parametrize(
    ("contract", "message"),
    [
        ({"multiple_of": {"cols": 48}}, "cols is 64, no multiple of 48"),
        ({"shapes": [{"depth": 4}]}, "names ['depth']"),
        ({"alignment": 24}, "contract is invalid: alignment"),
        ({"layouts": ["row_major"]}, "contract is invalid: layouts"),
    ],
)
def test_a_bad_precondition_names_its_fault(judge, contract, message):
    verdict = judge(relu(contract), RIGHT)
    assert verdict.outcome == "unscored" and message in verdict.reason


@pytest.mark.slow
def test_a_deployed_kernel_may_refuse_other_shapes_and_layouts(deployed):
    verdict = deployed(assuming("x.shape == (8, 64) and x.is_contiguous()"))
    assert (verdict.outcome, verdict.profile) == ("pass", "deployment"), verdict.failures
    assert any("the candidate refuses it, with AssertionError: unsupported" in note for note in verdict.notes)
    assert any("that only `deployment` allows" in note for note in verdict.notes)
    assert not any("refuses" in note for note in deployed(RIGHT).notes)


FAULTS = {
    "a silent wrong answer": (elementwise(after="return y * (x.shape[1] % 8 == 0)"), "{}", "CMP-03"),
    "refuses a shape that it is for": (
        assuming("len(x) == 8 and x.is_contiguous()"),
        {"shapes": [{"rows": 24}]},
        "CMP-03",
    ),
    "refuses values": (assuming("x.is_contiguous() and (len(x) == 8 or x.max() > 0)"), "{}", "CMP-01"),
    "hides a fault behind a refusal": (
        assuming(
            "x.shape == (8, 64)",
            before="x = x.clamp(min=-1e4) if x.max() < -1e4 else x",
            value="x * (x > 0) + (x == -1e4)",
        ),
        "{}",
        "PRC-01",
    ),
    "ignores strides at a listed shape": (
        elementwise()
        .replace("x = x.contiguous()", "x = x if len(x) == 24 else x.contiguous()")
        .replace("torch.empty_like(x)", "x.new_empty(x.shape)"),
        {"shapes": [{"rows": 24}]},
        "CMP-03",
    ),
    "flushes small inputs at a listed shape": (
        elementwise(after="return y * 0 if len(x) == 24 and x.abs().max() < 0.1 else y"),
        {"shapes": [{"rows": 24}]},
        "CMP-01",
    ),
    "faults": (
        assuming("x.is_contiguous()", launch="apply(x, y, 1 if len(x) == 8 else 4096)", mask="(i < n) | (i > 2**20)"),
        "{}",
        "CMP-03",
    ),
}


QUICK = ("a silent wrong answer", "refuses values")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in FAULTS])
def test_a_deployed_kernel_still_fails(deployed, name):
    candidate, contract, gate = FAULTS[name]
    assert gate in deployed(candidate, contract).failures


@pytest.mark.slow
def test_pytorchs_attention_passes_every_gate_when_it_is_deployed():
    call = "torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)"
    inputs = "*(torch.randn(2, 2, length, width, dtype=torch.bfloat16) for _ in 'qkv')"
    top = "length, width = 128, 64\ncontract = {'allowed_ops': ['scaled_dot_product_attention']}"
    candidate = elementwise("x * 2").replace("(self, x):", f"(self, q, k, v):\n        x = {call}")
    with Verifier(profile="deployment", baseline="none") as verifier:
        verdict = verifier.verify(problem(f"2 * {call}", inputs, args="q, k, v", top=top), candidate, seed=1)
    assert verdict.outcome == "pass", verdict.failures or verdict.reason
