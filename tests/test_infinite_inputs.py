"""Which finite results may stand where an infinite input makes the reference's result non-finite."""

import pytest
import torch
from small_sources import SMALL
from sources import problem

from kernel_contract.core.probe import Poison, Probe
from kernel_contract.judge.oracle import Oracle
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

# As PyTorch's rms_norm on a GPU does, this makes a whole row NaN for one infinity.
RMS = "x * (x.var(-1, False, True) + x.mean(-1, True) ** 2).rsqrt()"
SOFTSIGN = "x / (1 + x.abs())"


def rms(x):
    return x * x.square().mean(-1, True).rsqrt()


@pytest.mark.parametrize(
    ("reference", "value", "answer", "right"),
    [
        (RMS, "-inf", rms, True),
        (RMS, "-inf", lambda x: rms(x.double().clamp(-1e100, 1e100)).float(), True),
        (RMS, "-inf", lambda x: rms(x).masked_fill(rms(x) == 0, 1.0), False),
        (RMS, "-inf", lambda x: rms(x).nan_to_num(0), False),
        (SOFTSIGN, "inf", lambda x: (x / (1 + x.abs())).nan_to_num(1), True),
        (SOFTSIGN, "inf", lambda x: (x / (1 + x.abs())).nan_to_num(0), False),
        ("x.exp()", "inf", lambda x: x.exp().nan_to_num(0, 0), False),
        ("x.exp()", "inf", lambda x: x.exp().nan_to_num(), False),
        ("x * (-x).exp()", "-inf", lambda x: (x * (-x).exp()).nan_to_num(0, 0, 0), False),
        ("x * x.sigmoid()", "-inf", lambda x: (x * x.sigmoid()).nan_to_num(0), True),
        ("x.exp() / (1 + x.exp())", "inf", torch.sigmoid, True),
    ],
)
def test_only_the_limit_may(reference, value, answer, right):
    task = Task(Problem("task", problem(reference, top=SMALL)), torch.device("cpu"), "contract")
    case = Oracle(task, 1, tf32=False).case(Probe(poison=Poison(value, 0)))
    got = answer(*case.given.inputs)
    assert (got.isfinite() & ~case.expected[0].isfinite()).any()
    mismatch = case.compare([got])
    assert (mismatch and mismatch.kind) == (None if right else "lost_non_finite")
