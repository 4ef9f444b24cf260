"""Integer inputs get other patterns only where those are still valid."""

import pytest
import torch
from sources import problem

from kernel_contract.core.probe import Probe
from kernel_contract.judge.oracle import Oracle
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

TINY = (("rows", 8),)


def oracle_of(forward, integers, name):
    source = problem(forward, f"torch.randn(rows, cols), {integers}", args=f"x, {name}", top="rows, cols = 64, 16")
    return Oracle(Task(Problem("task", source), torch.device("cpu"), "contract"), 1, tf32=False)


def other_patterns(oracle):
    """The integers of a call with varied ones, and of the call before another."""
    probe = Probe(TINY, earlier="other")
    return oracle.draw(Probe(TINY, "varied")).given.inputs[1], oracle.earlier(probe, oracle.case(probe))[1]


@pytest.mark.parametrize(
    ("name", "integers"), [("ends", "torch.arange(9) * rows // 8"), ("cu_seqlens", "torch.arange(rows + 1)")]
)
def test_borders_that_happen_to_count_up_keep_their_order(name, integers):
    oracle = oracle_of(f"x.cumsum(0)[{name}[1:] - 1]", integers, name)
    assert [found.tolist() for found in other_patterns(oracle)] == [list(range(9))] * 2


def test_positions_are_shuffled():
    for found in other_patterns(oracle_of("x * at[:, None]", "torch.arange(rows)", "at")):
        assert found.tolist() != sorted(found.tolist()) == list(range(8))


def test_an_earlier_call_gets_no_pattern_that_the_reference_refuses():
    oracle = oracle_of("torch.cat(x[1:].split(ends.diff().tolist())).exp()", "torch.arange(rows)", "ends")
    assert other_patterns(oracle)[1].tolist() == list(range(8))
