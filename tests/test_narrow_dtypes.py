"""Tasks with fp8 inputs, and references that cast to 16 bits on the way."""

from contextlib import suppress

import pytest
import torch
from sources import elementwise, problem

from kernel_contract.core.probe import Probe
from kernel_contract.judge.oracle import Oracle
from kernel_contract.numerics.exactness import Exactness, Inexact
from kernel_contract.numerics.precision import Precision
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

SIZES = "rows, cols = 16, 64"
FP8 = "torch.randn(rows, cols).clamp(-2, 2).to(torch.float8_e4m3fn)"


def test_a_kernel_may_read_fp8(judge):
    source = problem("(x.float() * 0.3).bfloat16()", FP8, top=SIZES)

    def candidate(value):
        return elementwise(value, before="y = torch.empty_like(x, dtype=torch.bfloat16)")

    right = judge(source, candidate("x * 0.3"))
    assert right.outcome == "pass", right.failures or right.reason
    assert judge(source, candidate("x * 0.31")).outcome == "wrong"


REFERENCES = {
    "a constant in fp32": (
        "x @ w.T @ torch.tensor([[0.5]] * len(w), dtype=torch.float32)",
        "torch.randn(rows, cols), torch.randn(rows, cols)",
    ),
    "a product in bf16": ("(x * 0.5).bfloat16() @ w.T", "torch.randn(rows, cols), torch.randn(rows, cols).bfloat16()"),
    "attention in fp16": (
        "torch.nn.functional.scaled_dot_product_attention(x[None].half(), w[None], w[None])",
        "torch.randn(rows, cols), torch.randn(rows, cols).half()",
    ),
    "a scaled product": (
        "torch._scaled_mm(x, w.T, *[torch.tensor(0.7)] * 2, out_dtype=torch.bfloat16)",
        f"{FP8}, {FP8}",
    ),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_the_oracle_runs_a_reference_that_names_narrow_dtypes(name):
    task = Task(Problem("p.py", problem(*REFERENCES[name], args="x, w", top=SIZES)), torch.device("cpu"), "contract")
    case = Oracle(task, 0, tf32=True).case(Probe((), "own"))
    (oracle,) = case.reference.run_wide(case.given)
    dtype = case.expected[0].dtype
    assert case.compare([oracle.to(dtype)]) is None
    assert case.compare([(oracle * 1.05).to(dtype)]).kind == "value"


def test_fp8_integers_can_be_exact():
    x = torch.arange(8.0, device="cuda" if torch.cuda.is_available() else "cpu")
    for scale, exact in ((1, True), (0.25, False)):
        narrow = (scale * x).to(torch.float8_e4m3fn)
        with suppress(Inexact), Exactness(Precision(torch.float32, False)) as trace:
            narrow.float() + narrow.clone().float()
        assert trace.exact == exact
