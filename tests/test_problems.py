"""Importing KernelBench problems: sizes, inputs, parameters and broken files."""

from contextlib import closing

import pytest
import torch
from sources import LAYER_NORM, RELU, RIGHT, elementwise, problem

from kernel_contract import Verifier
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.probe import Probe
from kernel_contract.sandbox.fork_server import ForkServer
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task
from kernel_contract.verifier import connection


def load(source):
    return Task(Problem("p.py", source), torch.device("cpu"), "contract")


CONVOLUTION = problem(
    "self.norm(self.conv(x))",
    "torch.rand(batch, channels, height, width)",
    init="self.conv = torch.nn.Conv2d(*sizes); self.norm = torch.nn.GroupNorm(8, sizes[1])",
    init_args="channels, filters, kernel_size",
    top="batch, channels = 128, 2 * 32\nfilters = 64\nheight = width = 512\nkernel_size = 5",
)


def test_sizes_vary_and_settings_do_not():
    assert load(CONVOLUTION).shapes.sizes == {"batch": 128, "channels": 64, "height=width": 512, "filters": 64}


def test_every_planned_shape_is_one_that_the_reference_accepts():
    task = load(CONVOLUTION)
    plan = task.plan(task.full_shape(), 1 << 16)
    assert task.shapes.elements(plan.full) <= 1 << 16
    assert len({plan.small, plan.odd, plan.battery, plan.ones}) == 4
    assert len(plan.longer) == 5
    for shape in (plan.small, plan.odd, plan.ones, *plan.longer):
        assert task.build(shape, None, 0)(*task.inputs.draw(Probe(shape), 0)).numel()


def test_a_size_that_the_model_reads_as_a_global_is_fixed():
    assert load(problem("x / cols")).shapes.sizes == {"rows": 8}


def test_a_problem_may_fix_a_size():
    assert load(problem("x", top='rows, cols = 8, 512\ncontract = {"fixed": ["rows"]}')).shapes.sizes == {"cols": 512}


def test_probes_keep_the_structure_that_get_inputs_builds():
    inputs = (
        "torch.rand(n, n).triu(), torch.rand(n, n).softmax(1), "
        "(torch.rand(n) * n).long(), (torch.rand(n) > 0.5).float()"
    )
    task = load(problem("a @ p * mask[labels]", inputs, args="a, p, labels, mask", top="n = 32"))
    a, p, labels, mask = task.inputs.draw(Probe(values="negative"), 0)
    assert a.min() < 0
    assert not a.tril(-1).any()
    torch.testing.assert_close(p.sum(1), torch.ones(32))
    assert 0 <= labels.min() < labels.max() < 32
    assert set(mask.tolist()) == {0, 1}


def test_inputs_from_numpy_vary_too():
    task = load(problem("x", "torch.from_numpy(numpy.random.rand(8, 8))", top="import numpy"))
    assert task.inputs.draw(Probe(), 0)[0].min() < 0


def test_kernelbook_constructor_arguments():
    source = LAYER_NORM.replace("*sizes", "width").replace("return [cols]", "return [[], {'width': cols}]")
    assert load(source).build((), None, 0).norm.normalized_shape == (512,)


def test_dropout_runs_in_eval_mode(judge):
    verdict = judge(problem("self.drop(x).relu()", init="self.drop = torch.nn.Dropout(0.5)"), RIGHT)
    assert verdict.outcome == "pass"
    assert any("eval mode" in note for note in verdict.notes)


def test_a_nan_may_spread_as_far_as_the_problem_declares(judge):
    spreads = elementwise(after="return y + 0 * y.sum(1, keepdim=True)")
    assert judge(RELU, spreads).gates["EXC-01"].status == "fail"
    assert judge(RELU + 'contract = {"spread": 1}', spreads).gates["EXC-01"].status == "pass"


def test_a_reference_that_asserts_on_its_domain_costs_only_those_probes(judge):
    entropy = problem("torch.nn.functional.binary_cross_entropy(x, torch.ones_like(x), reduction='none')")
    verdict = judge(entropy, elementwise("tl.where(tl.log(x) < -100, 100.0, -tl.log(x))"))
    assert verdict.outcome == "pass", verdict.failures or verdict.reason
    assert any("dropped" in note for note in verdict.notes)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def (", "SyntaxError"),
        ("import no_such_module", "no_such_module"),
        ("import torch", "does not define Model"),
        ("raise SystemExit(0)", "SystemExit"),
        (problem("x @ x"), "reference fails"),
        (problem("x + torch.rand_like(x)"), "different results"),
        (problem("x * torch.nan"), "no finite result"),
        (problem("None"), "no tensor"),
        (RELU + 'contract = {"backwards": True}', "backwards"),
    ],
    ids=range(9),
)
def test_a_broken_problem_is_unscored(judge, source, cause):
    verdict = judge(source, RIGHT)
    assert (verdict.outcome, verdict.reward) == ("unscored", None)
    assert cause in verdict.reason


def test_a_missing_problem_is_unscored(verifier, tmp_path):
    verdict = verifier.verify(tmp_path / "absent.py", RIGHT)
    assert verdict.outcome == "unscored"
    assert "No such file" in verdict.reason


@pytest.mark.slow
def test_a_problem_that_hangs_is_unscored(write, monkeypatch):
    monkeypatch.setattr(connection, "_MIN_SILENCE_SECONDS", 1)
    with Verifier(device="cpu", timeout=20) as verifier:
        verdict = verifier.verify(write("import time\ntime.sleep(600)"), RIGHT)
    assert verdict.outcome == "unscored"
    assert "no progress" in verdict.reason


@pytest.mark.slow
def test_a_problem_that_kills_the_judge_is_unscored_and_the_next_is_judged(judge):
    assert judge("import os\nos._exit(3)", RIGHT).outcome == "unscored"
    assert judge(RELU, RIGHT).outcome == "pass"


def test_a_fork_server_that_fails_is_known_to_be_lost_before_it_has_ended(tmp_path, monkeypatch):
    """The judge is started again only if it knows."""
    source = "def main(channel):\n    channel.recv(999), print('no room', flush=True), channel.close(), time.sleep(2)"
    (tmp_path / "failing_server.py").write_text(f"import time\n{source}")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(ForkServer("failing_server", "", lambda: None)) as server:
        with pytest.raises(Unscorable, match="the fork server has died: no room"):
            server.spawn(tmp_path, True, [])
        assert not server.alive
