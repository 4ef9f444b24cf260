"""A fused reference's calls are replayed from CUDA graphs, which must change no result."""

import pytest
import torch
from sources import problem

from kernel_contract.core.calls import run_model
from kernel_contract.core.probe import Poison, Probe
from kernel_contract.core.tensors import same_bits
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.pieces import pieces_of, replayed
from kernel_contract.judge.replays import Replays
from kernel_contract.tasks.catalog import read_task
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

LOOP = """
from torch.utils.checkpoint import checkpoint
rows, cols, contract = 8, 512, {"fused": True}
def piece(x):
    %s
"""


def on_gpu(name, source):
    return Task(Problem(name, source), torch.device("cuda", 0), "contract")


def results(oracle, probe):
    case = oracle.draw(probe)
    return case.expected + case.reference.run_wide(case.given)


@pytest.mark.gpu
@pytest.mark.parametrize(("checkpoint", "graphs"), [("checkpoint", range(8, 17)), ("(checkpoint)", [4])])
def test_replayed_results_have_the_bits_of_plain_calls(checkpoint, graphs):
    """In brackets it is not recognised, and the whole call is replayed."""
    name, source = read_task("gdn2_backward")
    task = on_gpu(name, source.replace("partial(checkpoint", f"partial({checkpoint}"))
    shapes, kinds = (task.modest, task.shapes.within(1 << 14)), ("own", "large", "zero", "signed", "sparse")
    probes = [Probe(shape, values) for values in kinds for shape in shapes]
    oracle = Oracle(task, 0, tf32=True)
    again = [results(oracle, probe) for probe in probes]
    # For each shape and dtype: the step, or both passes of a whole piece and of a shorter last one.
    assert len(oracle.shortcuts.replays) in graphs
    for probe, found in zip(probes, again, strict=True):
        assert all(map(same_bits, found, results(Oracle(task, 0, tf32=True), probe)))
    case = oracle.draw(probes[0])
    plain = run_model(case.reference.model, case.given.inputs, case.given.cotangents).tensors
    assert all((x - y).float().norm() <= 1e-3 * y.float().norm() for x, y in zip(case.expected, plain, strict=True))
    assert not oracle.shortcuts.names_float32
    oracle.forget_cases()
    assert not oracle.shortcuts.replays
    assert all(map(same_bits, again[0], [results(oracle, probes[0]) for _ in range(4)][-1]))


@pytest.mark.parametrize("name", ["gdn2_backward", "packed_delta_rule_backward"])
@pytest.mark.parametrize("poison", [None, Poison("inf")])
def test_pieces_give_the_results_and_gradients_of_the_plain_loop(name, poison):
    task = Task(Problem(*read_task(name)), torch.device("cpu"), "contract")
    case = Oracle(task, 0, tf32=True).draw(Probe(task.full_shape(), "own", poison=poison))
    model, given = case.reference.model, case.given
    (piece,) = pieces_of(model, task.problem.source)
    with replayed([piece], Replays()):
        assert piece.__globals__["recurrence"] is not piece
        found = run_model(model, given.inputs, given.cotangents).tensors
    assert piece.__globals__["recurrence"] is piece and given.inputs[0].shape[1] > 128
    torch.testing.assert_close(found, case.expected, equal_nan=True)


@pytest.mark.parametrize(
    ("body", "pieces"),
    [("return (x * 2,)", 1), ("return [2 * x, None]", 1), ("return (sum(x * (rows // 4) for _ in range(1)),)", 0)],
)
def test_a_function_that_reads_a_global_is_no_piece_and_any_result_is_kept(body, pieces):
    source = problem("checkpoint(piece, x, use_reentrant=False)[0]", top=LOOP % body)
    model, x = Problem("p.py", source).module(()).Model(), torch.randn(8, 512)
    found = pieces_of(model, source)
    assert len(found) == pieces
    with replayed(found, Replays()):
        y, dx = run_model(model, [x], [x]).tensors
    assert torch.equal(y, 2 * x) and torch.equal(dx, 2 * x)


@pytest.mark.gpu
def test_a_reference_that_branches_on_its_values_is_never_replayed():
    source = problem("x * 2 if x.sum() > 0 else x * 3", top='rows, cols = 8, 512\ncontract = {"fused": True}')
    oracle = Oracle(on_gpu("p.py", source), 0, tf32=True)
    for values, factor in [("ones", 2)] * 4 + [("negative", 3)]:
        case = oracle.draw(Probe((), values))
        assert torch.equal(case.expected[0], case.given.inputs[0] * factor)
    assert not oracle.shortcuts.replays
