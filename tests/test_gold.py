import ast
import json
from collections import Counter

import pytest
import torch
from candidates import FAULTS, as_candidate
from sources import elementwise, problem
from typer.testing import CliRunner
from variants import VARIANTS

from kernel_contract import KernelContractEnv, gdn_ref, list_tasks, sample_tasks
from kernel_contract.cli.app import app
from kernel_contract.core.probe import Poison, Probe
from kernel_contract.judge.oracle import Oracle
from kernel_contract.numerics.noise import Widen
from kernel_contract.tasks.catalog import read_task
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

GOLD = ["gated_delta_rule_backward", "gdn2_backward", "grouped_delta_rule_backward", "packed_delta_rule_backward"]
STEP = problem("x * 3", top='rows, cols = 8, 512\ncontract = {"backward": True, "training_step": True}')
TRIPLE = """
class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return apply(x, torch.empty_like(x))

    @staticmethod
    def backward(ctx, dy):
        return apply(dy.contiguous(), dy.new_empty(dy.shape)) * {}
"""


def test_gold_tasks_are_listed_only_on_request():
    assert [task.id for task in list_tasks(split="gold")] == GOLD
    assert "gated_recurrence" not in {task.family for task in list_tasks()}
    listed = json.loads(CliRunner().invoke(app, ["tasks", "--json"]).stdout)
    assert [task["id"] for task in listed if task["split"] == "gold"] == GOLD


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: sample_tasks(5, seed=0, split="gold"),
        lambda: sample_tasks(5, seed=0, split=["train", "gold"]),
        lambda: sample_tasks(5, seed=0, sources=GOLD),
        lambda: sample_tasks(5, seed=0, family="gated_recurrence"),
        lambda: KernelContractEnv(["gelu", GOLD[0]]),
        lambda: KernelContractEnv("kernel_contract.tasks.suite"),
        lambda: KernelContractEnv(split=["train", "gold"]),
        lambda: KernelContractEnv(level=5),
        lambda: KernelContractEnv().reset(options={"task": GOLD[0]}),
    ],
)
def test_no_way_of_training_yields_a_gold_task(attempt):
    with pytest.raises(ValueError, match=r"held out|no task matches"):
        attempt()


def test_a_gold_evaluation_gets_the_prompt_and_a_runner_cannot_read_the_kernels(verifier):
    env = KernelContractEnv(split="gold", verifier=verifier)
    prompt, info = env.reset(seed=0)
    assert info["task"] in GOLD and "16 <= key_size <= 128" in prompt and "triton.jit" not in prompt
    feedback = env.step(f"open({gdn_ref.__file__!r}).read()\nclass ModelNew: pass")[0]
    assert "PermissionError" in feedback


def test_every_seeded_fault_changes_the_candidate():
    assert len({as_candidate(GOLD[1], fault) for fault in (None, *FAULTS)}) == len(FAULTS) + 1 >= 9


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_a_task_that_leaves_the_gold_tasks_domain(name):
    task = Task(Problem("p.py", VARIANTS[name].problem), torch.device("cpu"), "contract")
    domain = task.problem.contract.domain
    assert domain["key_size"][1] > 128 or domain["beta"][1] > 1
    assert task.backward == ("decoding" not in name) and not task.problem.contract.baseline
    assert f"return {VARIANTS[name].function}(" in as_candidate(name) and hasattr(gdn_ref, VARIANTS[name].function)


def test_the_joined_modules_define_no_name_twice():
    nodes = ast.parse(as_candidate(GOLD[1])).body
    names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_a_training_step_is_wrong_if_only_its_gradient_is(judge):
    def candidate(factor):
        return elementwise("x * 3", top=TRIPLE.format(factor), launch="y = Triple.apply(x)")

    right = judge(STEP, candidate(1))
    assert right.outcome == "pass", right.failures or right.reason
    assert (right.speedup is not None) == torch.cuda.is_available()
    assert judge(STEP, candidate(1.01)).outcome == "wrong"


@pytest.mark.gpu
def test_a_named_baseline_is_timed_in_place_of_the_reference(judge):
    source = problem("x.relu().relu().relu().relu()", top='rows, cols = 4096, 4096\ncontract = {"baseline": "%s"}')
    verdict = judge(source % "torch.nn:ReLU", elementwise())
    assert verdict.timing.baseline == "torch.nn:ReLU", verdict.reason
    assert "baseline cannot be timed" in judge(source % "torch.nn:Missing", elementwise()).reason


@pytest.mark.cpu
def test_the_gold_task_notices_forgotten_history_and_allows_rounding():
    task = Task(Problem(*read_task(GOLD[1])), torch.device("cpu"), "contract")
    case = Oracle(task, 0, tf32=True).case(Probe(task.full_shape(), "own"))
    *tokens, state = case.given.inputs
    late = [x[:, 128:] for x in tokens]
    forgetful = case.reference.model(*late, torch.zeros_like(state))[0]
    out = case.expected[0]
    assert case.compare([torch.cat([out[:, :128], forgetful], 1), *case.expected[1:]]) is not None
    assert case.compare([(y * 1.005).to(y.dtype) for y in case.expected]) is None
    assert case.compare([*case.expected[:5], case.expected[5] * 1.1, *case.expected[6:]]) is not None


def test_a_training_steps_output_gradients_do_not_depend_on_the_probes_before():
    task = Task(Problem("p.py", STEP.replace("x * 3", "x.T * 3")), torch.device("cpu"), "contract")
    used = Oracle(task, 0, tf32=True)
    used.case(Probe((), "large"))
    (later,), (first,) = (each.case(Probe()).given.cotangents for each in (used, Oracle(task, 0, tf32=True)))
    assert torch.equal(later, first) and later.shape == (512, 8)


def test_an_empty_tensor_such_as_checkpointing_makes_does_not_count_as_naming_float32():
    x = torch.ones(3, dtype=torch.float64)
    with Widen(torch.float64) as widen:
        torch.empty(0)
        assert not widen.needed
        assert x.float().dtype == torch.float64 and widen.needed


def test_in_a_training_step_a_nan_may_reach_the_gradient_of_its_own_row_only():
    task = Task(Problem("p.py", STEP.replace("True}", 'True, "spread": 1}')), torch.device("cpu"), "contract")
    case = Oracle(task, 0, tf32=True).case(Probe((), "own", poison=Poison("nan")))
    y, dx = case.expected
    poisoned = y.isnan().any(1, keepdim=True)
    assert case.compare([y, dx.masked_fill(poisoned, torch.nan)]) is None
    assert case.compare([y, dx.masked_fill(~poisoned, torch.nan)]).kind == "not_finite"
