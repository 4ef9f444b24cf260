"""Plain functions and modules, from a test, a script, a notebook and the user's own packages."""

import functools
import importlib
import linecache
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from sources import RELU, elementwise

from kernel_contract import Verdict, assert_contract, check_function, counterexample_tensors
from kernel_contract.functions import public
from kernel_contract.functions.excerpt import ship
from kernel_contract.functions.writing import write
from kernel_contract.tasks import examples
from kernel_contract.tasks.problem import Problem

BLOCK = 1024


@pytest.fixture(autouse=True)
def session_judge(borrowed, monkeypatch):
    monkeypatch.setattr(public, "_warm", {})


@triton.jit
def product_kernel(x_ptr, w_ptr, y_ptr, n, cols, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, w = tl.load(x_ptr + i, mask=i < n), tl.load(w_ptr + i % cols, mask=i < n)
    tl.store(y_ptr + i, x * w * factor, mask=i < n)


def product(x, w, factor=1.0):
    y = x.new_empty(x.shape)
    product_kernel[(triton.cdiv(x.numel(), BLOCK),)](
        x.contiguous(), w.contiguous(), y, x.numel(), len(w), factor, BLOCK
    )
    return y


def with_backward(factor):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return product(x, w)

        @staticmethod
        def backward(ctx, dy):
            return product(dy, *ctx.saved_tensors, factor), None

    return Product.apply


class Gain(torch.nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.gain, self.multiply = torch.nn.Parameter(torch.randn(50)), multiply

    def forward(self, x):
        return self.multiply(x, self.gain)


def test_only_the_inputs_that_require_a_gradient_are_held_to_one():
    x, w = torch.randn(4, 50, requires_grad=True), torch.randn(50)
    assert assert_contract(with_backward(1.0), torch.mul, x, w, seed=0).gates["CMP-02"].status == "pass"


def test_a_failure_gives_the_gate_table_and_the_tensors_that_show_it(tmp_path):
    def ignores_strides(x, w):
        return product(x.as_strided(x.shape, (x.shape[1], 1)), w)

    x, w = torch.randn(4, 50), torch.randn(50)
    with pytest.raises(AssertionError, match=r"CMP-03 shapes +fail") as raised:
        assert_contract(ignores_strides, lambda x, w: x * w, x, w, seed=0, counterexample=tmp_path / "case.pt")
    verdict = Verdict.model_validate_json(raised.value.verdict.to_json())
    for case in (counterexample_tensors(verdict), torch.load(tmp_path / "case.pt")):
        (x, w), (expected,) = case["inputs"], case["expected"].values()
        example = verdict.gates["CMP-03"].counterexample
        assert not x.is_contiguous() and torch.equal(x * w, expected)
        assert f"{expected[tuple(example.index)]:.9g}" == example.expected
    with pytest.raises(ValueError, match="EXC-01 has no counterexample; the gates that failed are: CMP-03"):
        counterexample_tensors(verdict, "EXC-01")


def test_a_modules_parameters_are_set_as_the_references_are():
    x = torch.randn(4, 50)
    assert check_function(Gain(product), Gain(torch.mul), x, seed=0).outcome == "pass"
    assert check_function(Gain(functools.partial(product, factor=1.01)), Gain(torch.mul), x).outcome == "wrong"


def test_the_users_packages_go_along_as_they_are_now_and_nothing_else_does(tmp_path, monkeypatch):
    (tmp_path / "mine" / "ops").mkdir(parents=True)
    (tmp_path / "mine" / "ops" / "relu.py").write_text(elementwise(top="from my_settings import LEAK"))
    (tmp_path / "my_settings.py").write_text(f"LEAK = {str(tmp_path / 'secret')!r}")
    (tmp_path / "secret").write_text("7")
    api = "from .ops import relu\n\ndef fast(x):\n    return relu.ModelNew()(x)\n"
    api += "\ndef slow(x):\n    return x.relu() * {}\n\ndef nosy(x):\n    return open(relu.LEAK).read()\n"
    monkeypatch.syspath_prepend(tmp_path)
    for factor in ("1", "2.0"):
        (tmp_path / "mine" / "__init__.py").write_text(api.format(factor))
        mine = importlib.reload(importlib.import_module("mine"))
        verdict = check_function(mine.fast, mine.slow, torch.randn(4, 50), seed=0, layouts=["contiguous"])
        assert verdict.outcome == ("pass" if factor == "1" else "wrong"), verdict.reason
    assert re.search(
        r"PermissionError.*\(line 10 of mine/__init__.py\)", check_function(mine.nosy, mine.slow, torch.ones(4)).reason
    )


@pytest.mark.slow
def test_the_readmes_example_runs_as_a_script_outside_the_checkout(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = next(
        block for block in re.findall(r"```python\n(.*?)```", readme, re.DOTALL) if "assert_contract" in block
    )
    kernels = elementwise(top="def relu(x):\n    return apply(x.contiguous(), x.new_empty(x.shape))")
    (tmp_path / "my_kernels.py").write_text(kernels)
    (tmp_path / "example.py").write_text(example)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def rebuilt(value, folder):
    """As the judge gets it."""
    for name, data in ship(value, with_kernels=False).files.items():
        (folder / examples.CODE).mkdir(exist_ok=True, parents=True)
        (folder / examples.CODE / name).write_bytes(data)
    return examples.excerpt(str(folder))._make()


CELL = """
import functools, math, torch
OFFSETS = {"a": torch.tensor(3.0), "b": math.inf}

def doubled(function):
    @functools.wraps(function)
    def wrapper(x):
        return 2 * function(x)
    return wrapper

def even(n): return n == 0 or odd(n - 1)
def odd(n): return n != 0 and even(n - 1)

class Tools:
    @staticmethod
    def shift(x: torch.Tensor, by=OFFSETS["a"], *, most=math.inf):
        return min(x + by, most)

@doubled
def wrapped(x):
    return Tools.shift(x) * even(4)

first, second = (lambda x: x + 1), (lambda x: (lambda y: x * y)(5))
looped = [lambda x, k=k: x - k for k in (1, 7)][1]
static, bound = Tools.shift, functools.partial(Tools.shift, by=10)
"""


@pytest.mark.parametrize("name", ["wrapped", "first", "second", "looped", "static", "bound"])
def test_a_notebooks_function_does_the_same_in_another_module(name, tmp_path, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (len(CELL), None, CELL.splitlines(keepends=True), "<cell>"))
    exec(compile(CELL, "<cell>", "exec"), cell := {"__name__": "__main__"})
    assert rebuilt(cell[name], tmp_path)(torch.tensor(2.0)) == cell[name](torch.tensor(2.0))


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("candidate", "inputs", "options", "message"),
    [
        (lambda x: LOCK and x, [torch.ones(4)], {}, "candidate cannot be sent.*LOCK, which it uses, cannot be pickled"),
        (eval("lambda x: x"), [torch.ones(4)], {}, "source of <lambda> is in no file"),
        (functools.cache(product), [torch.ones(4)], {}, "product is wrapped outside its definition"),
        ("relu", [torch.ones(4)], {}, "candidate must be a function or a module, not str"),
        (product, [], {}, "at least one must be a tensor"),
        (product, [torch.ones(4), Path()], {}, "the input w holds a PosixPath"),
        (product, [torch.ones(4)], {"dtype": ["float16"]}, "dtype is neither a key"),
        (product, [torch.ones(4)], {"dtypes": ["half"]}, "contract is invalid: dtypes"),
        (product, [torch.ones(4, 8)], {"fixed": ["rows"]}, "rows is no size of the inputs; the choices are x_0, x_1"),
    ],
)
def test_what_cannot_be_checked_is_refused_with_its_cause(candidate, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_function(candidate, torch.relu, *inputs, **options)


def test_examples_keep_their_values_and_their_meaning_at_other_sizes(tmp_path):
    logits, labels, offsets = torch.randn(20, 6).T, torch.tensor([19, 3, -100, 0, 7, 7]), torch.tensor([0, 4, 9])
    inputs = [logits, labels, 20, {"rows": torch.ones(9), "offsets": offsets}]
    path, _ = write(torch.add, lambda logits, labels, classes, more: logits, inputs, {}, tmp_path)
    problem = Problem(path.name, path.read_text())
    own = problem.module(()).get_inputs()
    assert torch.equal(own[0], logits) and own[0].stride() == logits.stride() and torch.equal(own[1], labels)
    small = problem.module((("logits_0", 8), ("labels_0", 8), ("logits_1", 5))).get_inputs()
    assert (small[0].shape, small[1].tolist(), small[2]) == ((8, 5), [4, 0, -100, 0, 1, 1, 4, 0], 5)
    assert {*problem.contract.fixed} == {"more_rows_0", "more_offsets_0"}


def test_a_task_may_be_given_as_its_source(verifier):
    verdict = verifier.verify(RELU, elementwise("x + 1"), seed=0)
    assert verdict.outcome == "wrong" and verdict.task == f"reference-{verdict.task_digest}"
    assert counterexample_tensors(verdict, task=RELU)["inputs"][0].shape == (8, 512)
    with pytest.raises(ValueError, match="is not the one that was judged"):
        counterexample_tensors(verdict, task=RELU + "\nchanged = 1")
