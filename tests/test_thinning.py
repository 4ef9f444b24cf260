"""A part of a huge batch may settle a comparison, and must decide it as the whole would."""

from functools import cache

import pytest
import torch
from sources import problem

from kernel_contract.core.probe import Poison, Probe
from kernel_contract.judge import honest, reference, thinning
from kernel_contract.judge.oracle import Oracle
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

ROWS = 256
GELU, CENTRED = "torch.nn.functional.gelu(x)", "x - x.mean(1, keepdim=True)"
OTHER_WAYS = {
    GELU: lambda x: x * (0.5 + 0.5 * torch.erf(x * 0.5**0.5)),
    CENTRED: lambda x: x - x.flip(1).cumsum(1)[:, -1:] / x.shape[1],
}
PROBES = [Probe((), "signed"), Probe((), "spiked"), Probe((), "uneven_rows"), Probe(poison=Poison("nan"))]


@cache
def task(forward):
    return Task(Problem("p.py", problem(forward, top=f"rows, cols = {ROWS}, 512")), torch.device("cpu"), "contract")


@pytest.fixture
def batches(monkeypatch):
    """Of the noisy runs, as if each case were huge."""
    seen, noisy = set(), honest.HonestRuns.noisy

    def noting(runs, *arguments, **options):
        seen.add(len((results := noisy(runs, *arguments, **options))[0]))
        return results

    monkeypatch.setattr(reference, "FP64_LIMIT", 0)
    monkeypatch.setattr(thinning, "_LEAST_BYTES", 0)
    monkeypatch.setattr(honest.HonestRuns, "noisy", noting)
    return seen


def mismatch(forward, probe, answer):
    case = Oracle(task(forward), 1, tf32=True).case(probe)
    return case.compare([answer(case.given.inputs[0])])


def test_another_honest_way_is_settled_by_a_part_of_the_batch(batches):
    assert mismatch(GELU, PROBES[0], OTHER_WAYS[GELU]) is None
    assert batches == {ROWS // 16}


@pytest.mark.parametrize("forward", ["x - x.mean(0)", f"x.view({ROWS}, -1) - x.mean(1, keepdim=True)"])
def test_a_reference_that_needs_its_whole_batch_gets_it(batches, forward):
    assert mismatch(forward, PROBES[0], lambda x: eval(forward, {"x": x}) + 1e-3)
    assert batches == {ROWS}


@pytest.mark.parametrize("forward", OTHER_WAYS)
@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.values)
@pytest.mark.parametrize("where", [(17, 5), (32, slice(None)), slice(None)], ids=["one", "a row", "all"])
def test_an_error_of_any_size_is_judged_as_on_the_whole_batch(batches, monkeypatch, forward, probe, where):
    def accepted(error):
        def answer(x):
            y = OTHER_WAYS[forward](x)
            y[where] += error
            return y

        return mismatch(forward, probe, answer) is None

    errors = [2.0**power for power in range(-24, -3, 2)]
    thinned = list(map(accepted, errors))
    monkeypatch.setattr(thinning, "_LEAST_BYTES", 1 << 30)
    assert thinned == list(map(accepted, errors)) and thinned[0] and not thinned[-1]
