import json
import math

import pytest
import torch

from kernel_contract import Verifier


def problem(body, inputs="torch.randn(rows, width)", arguments="x", sizes="8, 64"):
    return f"""
import torch
rows, width = {sizes}
class Model(torch.nn.Module):
    def forward(self, {arguments}):
        return {body}
def get_inputs():
    return [{inputs}]
def get_init_inputs():
    return []
"""


LONG_ROWS = "torch.randn(rows, width, dtype=torch.bfloat16) / 2"
PAIR = {"inputs": "torch.randn(rows, width), torch.randn(rows, 1)", "arguments": "x, y"}


@pytest.mark.parametrize(
    ("source", "status", "kind"),
    [
        (problem("(x - x.mean(1, keepdim=True)).mean(1)"), "degenerate", "zeros"),
        (problem("x.sum(1, keepdim=True).softmax(1)"), "degenerate", "constant"),
        (problem("x.sigmoid().mean(1)", LONG_ROWS, sizes="4096, 4096"), "degenerate", "constant"),
        (problem("x.relu() - (-x).relu()"), "degenerate", "identity"),
        (problem("(x + y).softmax(1)", **PAIR), "degenerate", "unused_input"),
        (problem("x + torch.rand_like(x)"), "unjudgeable", "random"),
        (problem("x.exp()", sizes="2**20, 2**20"), "unjudgeable", "too_large"),
        (problem("x @ x"), "unjudgeable", "broken"),
        (
            problem("globals().setdefault(str((x.shape, x.dtype, x.device)), x.new_empty(x.shape)).copy_(x.exp())"),
            "unjudgeable",
            "reference",
        ),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_an_unsound_task_is_flagged(verifier, write, source, status, kind):
    report = verifier.desk.check_task(write(source), 0)
    assert (report.status, {fault.kind for fault in report.faults}) == (status, {kind}), report


def test_a_shortcut_that_only_fools_allclose_is_a_warning(verifier, write):
    report = verifier.desk.check_task(write(problem("x.relu()", "torch.rand(rows, width)")), 0)
    assert (report.status, [warning.kind for warning in report.warnings]) == ("sound", ["identity"])


def test_a_mean_loss_with_a_backward_is_sound(verifier, write):
    inputs = "torch.randn(rows, width).bfloat16() / 8, torch.randint(width, (rows,))"
    source = problem("torch.nn.functional.cross_entropy(x, y)", inputs, "x, y", "512, 64")
    report = verifier.desk.check_task(write(source + 'contract = {"backward": True}'), 0)
    assert report.status == "sound", report


def test_the_command_reports_each_task_and_fails_if_one_is_unsound(kcontract, write):
    def run(*tasks, status):
        reports = json.loads(kcontract("check-task", *tasks, "--json", "--jobs", 1, status=status).stdout)
        return [report["status"] for report in reports]

    assert run("swiglu", status=0) == ["sound"]
    assert run("missing.py", write(problem("x * y", **PAIR)), status=1) == ["unjudgeable", "sound"]


def test_a_listed_shape_at_which_the_reference_cannot_run_is_a_warning(verifier, write):
    source = (
        problem("x.relu() * x[int(x[0, 0].item() < 1e30) * 5]") + "contract = {'shapes': [{'rows': 4}, {'rows': 12}]}"
    )
    report = verifier.desk.check_task(write(source), 0)
    (warning,) = report.warnings
    assert report.status == "sound" and "shape {'rows': 4}, nothing is judged" in warning.detail
    assert "IndexError" in warning.detail


def test_a_listed_shape_whose_sizes_the_reference_refuses_is_a_warning(verifier, write):
    source = problem("x.relu() * x[5]") + "contract = {'shapes': [{'rows': 4}, {'rows': 12}]}"
    (warning,) = verifier.desk.check_task(write(source), 0).warnings
    assert "shape {'rows': 4}, nothing is judged" in warning.detail


def test_a_reference_may_read_its_lengths_on_the_host(verifier, write):
    lengths = "torch.randn(rows, width), torch.randint(1, 4, (rows,))"
    source = problem("x * x.new_tensor(n.tolist())[:, None]", lengths, "x, n", "256, 16")
    assert verifier.desk.check_task(write(source), 0).faults == []


@pytest.mark.gpu
def test_a_task_whose_oracle_does_not_fit_is_too_large(write):
    """Its reference alone fits, and equals itself bit for bit."""
    rows = math.isqrt(torch.cuda.get_device_properties(0).total_memory // 7)
    source = problem("x.relu() + x.new_zeros(int(x[0, 0].item() != 0.123) * len(x), len(x))[:, :1]", sizes=f"{rows}, 8")
    with Verifier(jobs=1) as verifier:
        assert [fault.kind for fault in verifier.desk.check_task(write(source), 0).faults] == ["too_large"]
