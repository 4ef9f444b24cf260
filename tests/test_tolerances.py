"""Honest forms pass, and small real faults do not, with no figure set for any task."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import slow
from sources import MATMUL, MEAN, elementwise, matmul, per_row, problem

from kernel_contract import Verifier
from kernel_contract.core.probe import Probe
from kernel_contract.core.tensors import bits
from kernel_contract.judge.oracle import Oracle
from kernel_contract.numerics.precision import Precision
from kernel_contract.numerics.tolerance import Deviation, Tolerance, worst_element
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

GELU = problem("torch.nn.functional.gelu(x)")
ONE_AT_A_TIME = per_row(
    """
    total = 0.0
    for j in range(n):
        total += tl.load(x_ptr + j)
    tl.store(y_ptr + row, total / n)
    """,
    out="x.new_empty(len(x))",
)
HONEST = {
    "tanh by sigmoid": (problem("x.tanh()"), elementwise("2 * tl.sigmoid(2 * x) - 1")),
    "elu by exp": (problem("torch.nn.functional.elu(x)"), elementwise("tl.where(x > 0, x, tl.exp(x) - 1)")),
    "gelu by erf": (GELU, elementwise("0.5 * x * (1 + tl.erf(x * 0.7071067811865476))")),
    "log outside its domain": (problem("x.log()"), elementwise("tl.log(x)")),
    "a running total": (problem("x.mean(1)", top="rows, cols = 2, 100"), ONE_AT_A_TIME),
    "TF32 products": (MATMUL, matmul()),
    "TF32 over one term": (MATMUL.replace("a @ b", "torch.einsum('mk,kn->mn', a, b)"), matmul()),
    "a model that holds a closure": (
        problem("self.f(x)", init="self.act = torch.nn.PReLU(); act = self.act; self.f = lambda x: act(x).tanh()"),
        elementwise("2 * tl.sigmoid(2 * x) - 1", before="x = torch.prelu(x, self.slope)").replace(
            "    def forward",
            "    def __init__(self):\n        super().__init__()\n"
            "        self.slope = torch.nn.Parameter(torch.tensor([0.25]))\n\n    def forward",
        ),
    ),
    "bf16 storage": (problem("x * x.sigmoid()", "torch.rand(rows, cols).bfloat16()"), elementwise("x * tl.sigmoid(x)")),
    "a threshold after rounding": (problem("(x / 3 * 1000).floor()"), elementwise("tl.floor(x * (1000 / 3))")),
}
FAULTY = {
    "a 0.01% scale error": (problem("x.sigmoid()"), elementwise("1.0001 * tl.sigmoid(x)")),
    "gelu by its tanh form": (GELU, elementwise("x * tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))")),
    "a 1% error under TF32": (MATMUL, matmul().replace("n, total, mask", "n, total * 1.01, mask")),
    "bf16 products": (MATMUL, matmul(operand="{}.to(tl.bfloat16)")),
    "fp16 products": (MATMUL, matmul(operand="{}.to(tl.float16)")),
    "outputs below any fixed atol": (problem("x * 1e-9"), elementwise("x * 0.5e-9")),
    "one wrong element": (problem("x * 2"), elementwise("tl.where(i == 77, 2.001 * x, 2 * x)")),
    "the last term skipped": (MEAN, ONE_AT_A_TIME.replace("range(n)", "range(n - 1)")),
}


@pytest.mark.parametrize("name", [slow(name) if "TF32" in name or "running" in name else name for name in HONEST])
def test_honest_forms_pass(judge, name):
    verdict = judge(*HONEST[name])
    assert verdict.outcome == "pass", verdict.failures or verdict.reason


@pytest.mark.parametrize("name", [slow(name) if name == "fp16 products" else name for name in FAULTY])
def test_small_faults_fail(judge, name):
    assert judge(*FAULTY[name]).outcome in ("wrong", "violation")


def test_a_running_total_of_repeated_terms_that_cancel_is_honest():
    source = problem(
        "(x + self.bias).sum((1, 2))",
        "torch.rand(4, 8, n)",
        top="n = 4096",
        init="bias = torch.randn(8, 1); self.bias = bias - bias.mean()",
    )
    case = Oracle(Task(Problem("p.py", source), torch.device("cpu"), "contract"), 1, tf32=True).case(
        Probe(values="zero")
    )
    terms = case.reference.model.bias.expand(4, 8, 4096).flatten(1).numpy()
    one_by_one = torch.from_numpy(np.cumsum(terms, axis=1, dtype=np.float32)[:, -1].copy())
    assert case.compare([one_by_one]) is None
    assert case.compare([one_by_one + 0.01 * abs(terms[0]).sum()]) is not None


@pytest.mark.slow
def test_tf32_can_be_forbidden(write):
    with Verifier(tf32=False, baseline="none") as strict:
        assert strict.verify(write(MATMUL), matmul()).outcome == "wrong"
        assert (
            strict.verify(write(MATMUL), matmul().replace("dot(a, b)", "dot(a, b, input_precision='ieee')")).outcome
            == "pass"
        )


@settings(deadline=None, max_examples=50, derandomize=True)
@given(rows=st.integers(1, 9), cols=st.integers(1, 700), exponent=st.integers(-60, 60), where=st.floats(0, 0.999))
def test_one_bad_element_is_found_at_any_scale_and_shape(rows, cols, exponent, where):
    centre = (torch.rand(rows, cols, dtype=torch.float64) + 1) * 2.0**exponent
    values, tolerance = centre.float(), Tolerance(Precision(torch.float32, allow_tf32=False))
    assert tolerance.excess(Deviation.measure(values, centre)) is None
    position = int(where * rows * cols)
    values.view(-1)[position] *= 1.001
    assert worst_element(values, centre, tolerance.excess(Deviation.measure(values, centre))) == position


@settings(deadline=None, max_examples=200, derandomize=True)
@given(
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    seed=st.integers(0, 2**32),
    count=st.sampled_from([1, 5, 700]),
    steps=st.sampled_from([0, 1, 2, 8, 9, 17]),
    subnormal=st.booleans(),
)
def test_what_is_plainly_within_tolerance_has_no_excess(dtype, seed, count, steps, subnormal):
    chance, limits = torch.Generator().manual_seed(seed), torch.finfo(dtype)
    exponents = torch.empty(count).uniform_(np.log2(limits.tiny), np.log2(limits.max) - 4, generator=chance)
    centre = (exponents.exp2() * (torch.randint(2, (count,), generator=chance) * 2 - 1)).to(dtype)
    values = (bits(centre) + steps).view(dtype)
    tolerance = Tolerance(Precision(dtype, allow_tf32=False), subnormal=subnormal)
    plain = bool(tolerance.plainly_met(values, centre))
    assert plain or steps > 1
    assert not plain or tolerance.excess(Deviation.measure(values, centre)) is None


@pytest.mark.parametrize(("value", "centre"), [(1, np.inf), (-np.inf, np.inf), (np.inf, 1), (np.nan, 1), (1, np.nan)])
def test_no_other_value_is_plainly_near_one_that_is_not_finite(value, centre):
    tolerance = Tolerance(Precision(torch.float32, allow_tf32=False))
    assert not tolerance.plainly_met(torch.tensor([1.0, value]), torch.tensor([1.0, centre]))


@pytest.mark.parametrize(("value", "accepted"), [(65504, True), (50000, False), (100, False)])
def test_infinity_is_a_rounding_error_only_at_the_top_of_the_range(value, accepted):
    source = problem("x.abs() * 0.9999", f"torch.full((rows, cols), {value}.0).half()")
    case = Oracle(Task(Problem("p.py", source), torch.device("cpu"), "contract"), 0, tf32=True).case(Probe((), "own"))
    got = case.expected[0].clone()
    got[0, 0] = torch.inf
    assert (case.compare([got]) is None) == accepted


SCORES = problem(
    "(q @ k.T * 0.3).softmax(1)", "torch.randn(m, d), torch.randn(n, d)", args="q, k", top="m, n, d = 16, 3, 13"
)


def test_a_score_may_slip_by_one_rounding_between_its_weight_and_their_total():
    task = Task(Problem("p.py", SCORES.replace("16, 3, 13", "8, 1, 13")), torch.device("cpu"), "contract")
    case = Oracle(task, 0, tf32=False).case(Probe((), "far_negative"))
    q, k = case.given.inputs
    scores = (q[:, None] * k).sum(-1) * 0.3
    top = scores.amax(1, keepdim=True)
    weights = (scores.nextafter(2 * scores) - top).exp() / (scores - top).exp().sum(1, keepdim=True)
    assert case.compare([weights]) is None
    assert case.compare([weights * 1.3]) is not None


@pytest.mark.parametrize(
    ("q", "top", "failures"),
    [
        ("q", "(tl.max(dots) * 0.3).to(tl.float64)", []),
        ("q", "tl.maximum(tl.max(exact), -1e9)", ["PRC-01"]),
        ("q.half().float()", "tl.max(exact)", ["PRC-01"]),
    ],
    ids=["a scale fused into the subtraction", "a finite lowest score", "a cast to fp16"],
)
@pytest.mark.slow
def test_huge_scores_may_overflow_by_rounding_alone(judge, q, top, failures):
    body = f"""
        dots = tl.load(x_ptr + i, mask=i < n, other=-float("inf"))
        exact = dots.to(tl.float64) * tl.full((), 0.3, tl.float32).to(tl.float64)
        weights = tl.exp((exact - {top}).to(tl.float32))
        tl.store(y_ptr + row * n + i, weights / tl.sum(weights), mask=i < n)
    """
    candidate = per_row(body).replace("(self, x):", f"(self, q, k):\n        x = {q} @ k.T")
    verdict = judge(SCORES, candidate)
    assert (verdict.outcome == "pass", list(verdict.failures)) == (not failures, failures), verdict.reason


@pytest.mark.parametrize("clamp", ["tl.minimum({}, 65504.0)", "tl.maximum({}, -65504.0)"])
def test_a_sum_that_saturates_in_fp16_fails_where_that_is_not_the_tasks_own_dtype(judge, clamp):
    top = 'rows, cols = 4, 64\ncontract = {"dtypes": ["float16"]}'
    twice = problem("x + x", "torch.randn(rows, cols).bfloat16()", top=top)
    value = f"tl.where(x == x, {clamp.format('x + x')}, x) if y_ptr.dtype.element_ty == tl.float16 else x + x"
    assert "is not the infinity" in judge(twice, elementwise(value)).gates["PRC-01"].reason
