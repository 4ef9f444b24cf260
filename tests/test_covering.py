"""The covering array, and the probes that are made from it."""

from itertools import combinations, product

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import problem

from kernel_contract.core.probe import VALUES, Probe
from kernel_contract.gates import GATES
from kernel_contract.gates.covering import cover
from kernel_contract.gates.crossed import crossed
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

LEVELS = st.lists(st.integers(1, 6), min_size=2, max_size=9)
SEEDS = st.integers(0, 2**56)
QUICK = settings(deadline=None, max_examples=25, derandomize=True)


def pairs_in(rows):
    return {pair for row in rows for pair in combinations(enumerate(row), 2)}


@QUICK
@given(LEVELS, SEEDS)
def test_every_two_levels_meet_in_few_rows(levels, seed):
    rows = cover(levels, seed)
    assert pairs_in(rows) == {
        ((f, a), (g, b))
        for f, g in combinations(range(len(levels)), 2)
        for a, b in product(range(levels[f]), range(levels[g]))
    }
    second, first = sorted(levels)[-2:]
    assert len(rows) <= 2.5 * first * second
    assert cover(levels, seed) == rows


@QUICK
@given(LEVELS, SEEDS)
def test_levels_that_exclude_each_other_never_meet_and_all_other_pairs_do(levels, seed):
    unusual = [(factor, level) for factor, count in enumerate(levels) for level in range(1, count)]
    groups = [*combinations(unusual, 2), *combinations(unusual[:12], 3)]
    apart = {frozenset(group) for group in groups if sum(map(sum, group)) % 3 == 0}
    rows = cover(levels, seed, apart)
    assert pairs_in(rows) == {pair for pair in pairs_in(cover(levels, seed)) if frozenset(pair) not in apart}
    assert not any(group <= set(enumerate(row)) for group in apart for row in rows)


RICH = problem(
    "(x * self.gain * scale + y).softmax(-1)",
    "torch.randn(rows, cols), torch.randn(rows, cols), 0.5",
    args="x, y, scale",
    init="self.gain = torch.nn.Parameter(torch.ones(sizes))",
    init_args="cols",
    top='rows, cols = 8, 64\ncontract = {"dtypes": ["float16", "bfloat16"], "backward": True}',
)
PLAN = Task(Problem("p.py", RICH), torch.device("cpu"), "contract").plan((), 1 << 16)


def planned(seed):
    return crossed(type(PLAN)(**vars(PLAN) | {"seed": seed}))


@QUICK
@given(SEEDS)
def test_crossed_probes_pair_shapes_dtypes_layouts_parameters_scalars_and_earlier_calls(seed):
    probes = planned(seed)
    views = [
        lambda p: p.shape,
        lambda p: p.dtype,
        lambda p: p.parameters,
        lambda p: p.scalars,
        lambda p: p.earlier,
        lambda p: dict(p.layouts).get(0),
        lambda p: dict(p.layouts).get(1),
    ]
    assert [len({view(p) for p in probes}) for view in views] == [5, 3, 4, 3, 2, 4, 4]
    for first, second in combinations([*views, lambda p: bool(p.poison)], 2):
        assert {(first(p), second(p)) for p in probes} == set(product(map(first, probes), map(second, probes)))
    assert len(probes) <= 40
    assert not any(p.poison and p.backward for p in probes)


@QUICK
@given(SEEDS)
def test_a_backward_meets_every_shape_and_every_dtype_but_changes_only_one(seed):
    backward = [p for p in planned(seed) if p.backward]
    assert (len({p.shape for p in backward}), len({p.dtype for p in backward})) == (5, 3)
    assert all(p.shape == PLAN.battery or p.dtype is None for p in backward)


def test_each_seed_draws_its_own_array():
    assert len({tuple(planned(seed)) for seed in range(5)}) == 5


def test_every_kind_of_value_belongs_to_one_gate():
    assert sorted(values for gate in GATES for values in gate.values) == sorted(VALUES.keys() - {"signed"})


@QUICK
@given(SEEDS)
def test_whatever_makes_a_probe_unusual_can_be_taken_away_and_has_a_gate_to_blame(seed):
    for probe in planned(seed):
        while probe != Probe(PLAN.battery):
            assert any(gate.subject(probe, PLAN) for gate in GATES), probe
            probe = next(probe.simpler(PLAN.battery))
