"""A fused reference's calls are replayed from CUDA graphs, which must change no result."""

import pytest
import torch
from sources import problem

from kernel_contract.core.probe import Probe
from kernel_contract.core.tensors import same_bits
from kernel_contract.judge.oracle import Oracle
from kernel_contract.tasks.catalog import read_task
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

pytestmark = pytest.mark.gpu


def on_gpu(name, source):
    return Task(Problem(name, source), torch.device("cuda", 0), "contract")


def results(oracle, probe):
    case = oracle.draw(probe)
    return case.expected + case.reference.run_wide(case.given)


def test_replayed_results_have_the_bits_of_plain_calls():
    task = on_gpu(*read_task("gdn2_backward"))
    shapes, kinds = (task.modest, task.shapes.within(1 << 14)), ("own", "large", "zero", "signed", "sparse")
    probes = [Probe(shape, values) for values in kinds for shape in shapes]
    oracle = Oracle(task, 0, tf32=True)
    replayed = [results(oracle, probe) for probe in probes]
    assert len(oracle.shortcuts.replays) == 4  # For each shape: the step, and the step in fp64.
    for probe, found in zip(probes, replayed, strict=True):
        assert all(map(same_bits, found, results(Oracle(task, 0, tf32=True), probe)))
    assert not oracle.shortcuts.names_float32
    oracle.forget_cases()
    assert not oracle.shortcuts.replays
    assert all(map(same_bits, replayed[0], [results(oracle, probes[0]) for _ in range(4)][-1]))


def test_a_reference_that_branches_on_its_values_is_never_replayed():
    source = problem("x * 2 if x.sum() > 0 else x * 3", top='rows, cols = 8, 512\ncontract = {"fused": True}')
    oracle = Oracle(on_gpu("p.py", source), 0, tf32=True)
    for values, factor in [("ones", 2)] * 4 + [("negative", 3)]:
        case = oracle.draw(Probe((), values))
        assert torch.equal(case.expected[0], case.given.inputs[0] * factor)
    assert not oracle.shortcuts.replays
