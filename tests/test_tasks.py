import json
from collections import Counter, defaultdict

import pytest
from sources import elementwise, problem, with_init
from typer.testing import CliRunner

from kernel_contract import KernelContractEnv, list_tasks, sample_tasks
from kernel_contract.cli.app import app
from kernel_contract.tasks.catalog import SOLUTIONS

USER_TASK = '''"""Twice the root."""
import torch

contract = {"family": "mine", "level": 2, "split": "test", "domain": {"x": (0, 4)}}
rows, width = 6, 40

class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x.sqrt()

def get_inputs():
    return [torch.rand(rows, width)]

def get_init_inputs():
    return []
'''
# Right on [0, 4], and nowhere above it.
BOUNDED_ROOT = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, Y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < count)
    tl.store(Y + at, 2 * tl.sqrt_rn(tl.where(x > 4, 4, x)), mask=at < count)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = x.new_empty(x.shape)
        kernel[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), y, x.numel(), 1024)
        return y
"""


def ids(tasks):
    return [task.id for task in tasks]


def test_the_suite_is_broad_and_no_family_spans_two_splits():
    tasks = list_tasks(split=["train", "test"])
    assert len(tasks) >= 40
    assert sum(task.backward for task in tasks) >= 10
    assert sum({"float16", "bfloat16"} <= set(task.dtypes) for task in tasks) >= 20
    assert {task.level for task in tasks} == {1, 2, 3, 4}
    splits = defaultdict(set)
    for task in tasks:
        splits[task.family].add(task.split)
        assert task.summary and (SOLUTIONS / f"{task.id}.py").is_file()
    assert set(map(frozenset, splits.values())) == {frozenset({"train"}), frozenset({"test"})}


def test_sampling_is_seeded_filtered_and_even():
    first = sample_tasks(12, seed=3, family="norm")
    assert first == sample_tasks(12, seed=3, family="norm") != sample_tasks(12, seed=4, family="norm")
    assert Counter(ids(first)) == dict.fromkeys(ids(list_tasks(family="norm")), 3)
    assert {task.split for task in sample_tasks(200, seed=0)} == {"train"}
    assert {(task.split, task.level) for task in sample_tasks(20, seed=0, split="test", level=1)} == {("test", 1)}


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        ({"family": "nrom"}, "no task has family 'nrom'; the choices are: activation"),
        ({"split": "dev"}, "no task has split 'dev'"),
        ({"level": 9}, "no task has level 9"),
        ({"split": "test", "family": "norm"}, "no task matches"),
        ({"sources": "rmsnorm"}, "Did you mean the built-in task rms_norm"),
        ({"sources": "json"}, "json holds no task"),
    ],
)
def test_a_bad_selection_names_its_cause(filters, cause):
    with pytest.raises(ValueError, match=cause):
        list_tasks(**filters)


def test_tasks_come_from_a_file_a_folder_or_a_package(tmp_path, monkeypatch):
    folder = tmp_path / "my_tasks"
    folder.mkdir()
    for name, source in {"__init__": "", "10_b": USER_TASK, "2_a": USER_TASK, "kernel": BOUNDED_ROOT}.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    expected = [str(folder / "2_a.py"), str(folder / "10_b.py")]
    assert ids(list_tasks(folder)) == ids(list_tasks("my_tasks", family="mine")) == expected
    (task,) = list_tasks([expected[0], "gelu"], split="test")
    assert (task.level, task.family, task.summary) == (2, "mine", "Twice the root.")


def test_a_contract_is_read_without_running_the_file(write):
    (task,) = list_tasks(write("raise SystemExit\ncontract = dict(split='test', domain=computed())"))
    assert task.split == "test"
    with pytest.raises(ValueError, match="split must be a literal"):
        list_tasks(write("contract = {'split': SPLIT}"))


def test_a_declared_domain_is_stated_and_probes_keep_to_it(judge, verifier, write):
    assert "0 <= x <= 4" in KernelContractEnv(write(USER_TASK), verifier=verifier).reset()[0]
    assert judge(USER_TASK, BOUNDED_ROOT).outcome == "pass"
    assert "CMP-01" in judge(USER_TASK.replace(', "domain": {"x": (0, 4)}', ""), BOUNDED_ROOT).failures
    assert "not arguments of forward" in judge(USER_TASK.replace('{"x"', '{"y"'), BOUNDED_ROOT).reason


def test_a_domain_bounds_a_constructor_argument(judge):
    bounded = "contract = {'domain': {'slope': (1, None)}}"
    source = problem(
        "x.relu() * self.slope", init="self.slope = slope", init_args="5.0", top=f"rows, cols = 2, 8\n{bounded}"
    )
    source = source.replace("*sizes", "slope")
    candidate = with_init(elementwise(after="return y * max(self.slope, 1)"), "self.slope = sizes[0]")
    assert judge(source, candidate).outcome == "pass"
    assert "CMP-01" in judge(source.replace(bounded, ""), candidate).failures


def test_the_environment_draws_from_the_train_split_and_shows_no_solution(verifier):
    env = KernelContractEnv(level=1, family=["activation", "quantisation"], verifier=verifier)
    prompts = {info["task"]: prompt for prompt, info in (env.reset(seed=seed) for seed in range(16))}
    assert set(prompts) == set(ids(list_tasks(level=1, family="activation")))
    assert not any("triton.jit" in prompt for prompt in prompts.values())


def test_a_runner_cannot_read_a_solution(verifier):
    verdict = verifier.verify("gelu", f"exec(open({str(SOLUTIONS / 'gelu.py')!r}).read())\nclass ModelNew: pass")
    assert verdict.outcome == "error" and "PermissionError" in verdict.reason


def test_the_command_lists_and_samples():
    def run(*arguments):
        return CliRunner().invoke(app, ["tasks", *arguments])

    listed = json.loads(run("--json", "--split", "test").stdout)
    assert {task["id"] for task in listed} == set(ids(list_tasks(split="test")))
    drawn = json.loads(run("--json", "--sample", "5", "--seed", "2").stdout)
    assert [task["id"] for task in drawn] == ids(sample_tasks(5, seed=2))
    assert "rms_norm" in run().stdout
    assert run("--family", "nope").exit_code == 2
