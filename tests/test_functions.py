"""Plain functions and modules, from a test, a script, a notebook and the user's own packages."""

import functools
import importlib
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

    x, w, file = torch.randn(4, 50), torch.randn(50), tmp_path / "new" / "case.pt"
    with pytest.raises(AssertionError, match=r"CMP-03 shapes +fail") as raised:
        assert_contract(ignores_strides, lambda x, w: x * w, x, w, seed=0, counterexample=file)
    verdict = Verdict.model_validate_json(raised.value.verdict.to_json())
    for case in (counterexample_tensors(verdict), torch.load(file)):
        (x, w), (expected,) = case["inputs"], case["expected"].values()
        example = verdict.gates["CMP-03"].counterexample
        assert not x.is_contiguous() and torch.equal(x * w, expected)
        assert f"{expected[tuple(example.index)]:.9g}" == example.expected
    with pytest.raises(ValueError, match="EXC-01 has no counterexample; the gates that failed are: CMP-03"):
        counterexample_tensors(verdict, "EXC-01")


@triton.autotune([triton.Config({"BLOCK": BLOCK})], key=["n"])
@triton.heuristics({"EMPTY": lambda arguments: not arguments["n"]})
@triton.jit
def doubling_kernel(x_ptr, n, EMPTY: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + i, 2 * tl.load(x_ptr + i, mask=i < n), mask=i < n)


@torch.library.triton_op("functions_test::double_", mutates_args=["x"])
def double_(x: torch.Tensor, spared: int) -> None:
    torch.library.wrap_triton(doubling_kernel)[(triton.cdiv(x.numel(), BLOCK),)](x, x.numel() - spared)


def test_an_operator_that_works_in_place_and_returns_nothing():
    def reference(x):
        x.mul_(2)

    for spared, outcome in enumerate(("pass", "wrong")):
        candidate = functools.partial(torch.ops.functions_test.double_, spared=spared)
        verdict = check_function(candidate, reference, torch.randn(200), seed=0, layouts=["contiguous"])
        assert (verdict.outcome, verdict.own_share) == (outcome, 1), verdict.reason


def test_a_fault_that_only_a_declared_shape_has_on_large_values():
    def saturates(x, w):
        return product(x.clamp(-50, 50) if len(x) == 21 else x, w)

    inputs, options = (torch.randn(4, 50), torch.randn(50)), {"shapes": [{"x_0": 21}], "dtypes": [torch.float32]}
    assert [*check_function(saturates, torch.mul, *inputs, seed=0, **options).failures] == ["CMP-01", "PRC-01"]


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
        (product, [torch.ones(4)], {"multiple_of": {"x_0": 8}}, "x_0 is 4, and the contract says"),
        (product, [torch.ones(4)], {"domain": {"x": (2, None)}}, "in the examples, x lies outside its domain"),
        (product, [torch.ones(4), torch.ones(4)], {"shapes": [{"x_0": 8, "w_0": 9}]}, "x_0 and w_0 are one size"),
        (product, [torch.ones(4, 8)], {"fixed": ["rows"]}, "rows is no size of the inputs; the choices are x_0, x_1"),
    ],
)
def test_what_cannot_be_checked_is_refused_with_its_cause(candidate, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_function(candidate, torch.relu, *inputs, **options)


def test_a_task_may_be_given_as_its_source(verifier):
    verdict = verifier.verify(RELU, elementwise("x + 1"), seed=0)
    assert verdict.outcome == "wrong" and verdict.task == f"reference-{verdict.task_digest}"
    assert counterexample_tensors(verdict, task=RELU)["inputs"][0].shape == (8, 512)
    with pytest.raises(ValueError, match="is not the one that was judged"):
        counterexample_tensors(verdict, task=RELU + "\nchanged = 1")
