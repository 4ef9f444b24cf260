"""Integer inputs get other patterns only where those are still valid."""

import pytest
import torch
from sources import elementwise, problem

from kernel_contract.core.calls import run_model
from kernel_contract.core.probe import Probe
from kernel_contract.judge.bounds import InRange, OutOfRange
from kernel_contract.judge.oracle import Dropped, Oracle
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

TINY = (("rows", 8),)


def oracle_of(forward, integers, name, top="rows, cols = 64, 16"):
    source = problem(forward, f"torch.randn(rows, cols), {integers}", args=f"x, {name}", top=top)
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


def test_a_single_position_stays_zero():
    oracle = oracle_of("x * at[:, None]", "torch.arange(rows)", "at")
    drawn = (oracle.draw(Probe((("rows", 1),), "varied", trial=trial)) for trial in range(20))
    assert {int(case.given.inputs[1]) for case in drawn} == {0}


SEGMENTS = "torch.stack([x[a:b].sum(0) for a, b in zip(ends.tolist(), ends[1:].tolist())])"


def test_equal_sequences_are_made_uneven():
    oracle = oracle_of(SEGMENTS, "torch.arange(9) * rows // 8", "ends")
    for trial in range(20):
        ends = oracle.draw(Probe((), "varied", trial=trial)).given.inputs[1]
        assert (ends[0], ends[-1]) == (0, 64) and 0 < ends.diff().min() < ends.diff().max()


def lengths_under(contract, values):
    top = f"length, cols = 32, 5\nrows = 8 * length\ncontract = {contract}"
    oracle = oracle_of(SEGMENTS, "torch.arange(9) * length", "ends", top)
    drawn = [oracle.draw(Probe((), values, trial=trial)).given.inputs[1] for trial in range(20)]
    assert all((ends[0], ends[-1]) == (0, 256) for ends in drawn)
    return {length for ends in drawn for length in ends.diff().tolist()}


@pytest.mark.parametrize(
    ("contract", "least", "most", "step"),
    [
        ({}, 1, 128, 1),
        ({"domain": {"length": (26, 40)}}, 26, 40, 1),
        ({"domain": {"length": (0, None)}}, 0, 128, 1),
        ({"multiple_of": {"length": 16}}, 16, 128, 16),
    ],
)
def test_uneven_sequences_keep_the_contract_and_reach_its_bounds(contract, least, most, step):
    assert lengths_under(contract, "varied") - {32}
    assert {least, most} <= (far := lengths_under(contract, "highest"))
    assert far | lengths_under(contract, "varied") <= {*range(least, most + 1, step)}


def test_offsets_need_no_leading_zero():
    oracle = oracle_of("x.cumsum(0)[offsets - 1]", "torch.arange(1, 9) * rows // 8", "offsets")
    offsets = oracle.draw(Probe((), "varied")).given.inputs[1]
    assert offsets[-1] == 64 and len(offsets) == 8 and 0 < offsets.diff().min() < offsets.diff().max()


@pytest.mark.parametrize(
    ("name", "integers"),
    [
        ("ends", "torch.arange(9) * rows // 8"),
        ("offsets", "torch.arange(1, 9) * rows // 8"),
        ("cu_seqlens", "torch.tensor([0, *sorted(torch.randint(rows, (5,)).tolist()), rows])"),
    ],
)
def test_a_forward_before_the_backward_gets_the_sequences_in_reverse(name, integers):
    oracle, calls = oracle_of(f"x.cumsum(0)[{name} - 1]", integers, name), []
    given = oracle.draw(Probe((), "varied", backward="interleaved")).given

    def model(x, borders):
        calls.append(borders.diff(prepend=borders.new_zeros(1)).tolist()[name != "offsets" :])
        return x.cumsum(0)[borders - 1]

    run_model(model, given.inputs, given.cotangents, given.script)
    assert calls[0] != calls[1] == calls[0][::-1]


def test_bucket_edges_that_end_at_a_size_by_chance_cost_no_probe():
    assert oracle_of("torch.bucketize(x, edges.float())", "torch.arange(9) * 8", "edges").expected(Probe(TINY))


@pytest.mark.parametrize("more", ["rows // 8", "torch.randn(rows // 8)", "torch.arange(rows) % (rows // 8)"])
def test_borders_stay_beside_an_input_that_may_tell_their_lengths(more):
    source = problem(
        SEGMENTS,
        f"torch.randn(rows, cols), torch.arange(9) * rows // 8, {more}",
        args="x, ends, more",
        top="rows, cols = 64, 16",
    )
    oracle = Oracle(Task(Problem("task", source), torch.device("cpu"), "contract"), 1, tf32=False)
    assert oracle.draw(Probe((), "varied")).given.inputs[1].tolist() == list(range(0, 65, 8))


def test_sizes_that_break_the_borders_are_dropped():
    oracle = oracle_of(SEGMENTS, "torch.tensor([0, 5, 50, rows])", "ends")
    assert oracle.expected(Probe((("rows", 51),)))
    with pytest.raises(Dropped, match="ends no longer rises"):
        oracle.case(Probe(TINY))


@pytest.mark.cpu
@pytest.mark.slow
def test_many_programs_cannot_shrink_a_task_to_a_size_that_is_dropped(judge):
    drawn = "torch.randn(rows, cols), torch.tensor([0, 3, 2**9])"
    source = problem("x.relu() + 0 * ends[1]", drawn, args="x, ends", top="rows, cols = 512, 16")
    candidate = elementwise("x", launch="apply(x, y, 2100)").replace("(self, x)", "(self, x, ends)")
    assert judge(source, candidate).outcome == "wrong"


@pytest.mark.parametrize(
    ("use", "least"),
    [
        (lambda x, at: x[:, at], -5),
        (lambda x, at: x[torch.ones(3, dtype=torch.bool), at], -5),
        (lambda x, at: x.clone().index_put_((at * 0, at), torch.tensor(1.0)), -5),
        (lambda x, at: x.gather(-1, at[None]), 0),
        (lambda x, at: x.clone().scatter_(1, at[None], 1.0), 0),
        (lambda x, at: x.index_select(1, at), 0),
        (lambda x, at: x.index_add(1, at, x[:, :1]), 0),
        (lambda x, at: torch.nn.functional.embedding(at, x.T), 0),
    ],
)
def test_an_index_is_refused_before_it_reaches_a_kernel(use, least):
    x = torch.randn(3, 5)
    with InRange():
        for inside in (least, 4):
            use(x, torch.tensor([inside]))
        for outside in (least - 1, 5):
            with pytest.raises(OutOfRange, match=f"index {outside} "):
                use(x, torch.tensor([outside]))


def test_sizes_at_which_positions_leave_their_cache_are_dropped(verifier):
    """On a GPU each such probe would otherwise cost a judge."""
    inputs, top = "torch.randn(slots, 8), torch.arange(tokens)", "slots, tokens = 24, 16"
    source = problem("x[at].relu()", inputs, args="x, at", top=top)
    assert verifier.desk.check_task(source, 0).faults == []


def test_ids_in_one_fixed_pattern_are_shuffled_in_whole_rows():
    oracle = oracle_of("x * (1 + expert.sum(1, True))", "(torch.arange(rows)[:, None] + torch.arange(2)) % 3", "expert")
    own = oracle.draw(Probe(TINY)).given.inputs[1].tolist()
    for found in other_patterns(oracle):
        assert found.tolist() != own and sorted(found.tolist()) == sorted(own)


@pytest.mark.parametrize("integers", ["torch.arange(rows) % 5", "(torch.arange(cols) % 5).repeat(rows, 1)"])
def test_positions_that_restart_still_count_up_from_zero(integers):
    oracle = oracle_of("x * at.view(len(x), -1)", integers, "at")
    drawn = torch.cat([oracle.draw(Probe((), "varied", trial=n)).given.inputs[1].view(1, -1) for n in range(8)])
    at = drawn.view(-1, oracle.draw(Probe()).given.inputs[1].shape[-1])
    assert not at[:, 0].any() and ((at.diff() == 1) | (at[:, 1:] == 0)).all() and at.max() == 4
    assert len(at.unique(dim=0)) > 0.8 * len(at)


def test_sorted_ids_stay_sorted_and_their_runs_stay_whole():
    oracle = oracle_of("x * (1 + group[:, None])", "torch.arange(rows) // 16", "group")
    drawn = [oracle.draw(Probe((), "varied", trial=trial)).given.inputs[1].view(4, 16) for trial in range(20)]
    assert all((runs == runs[:, :1]).all() and (runs[:, 0].diff() >= 0).all() for runs in drawn)
    assert len({tuple(runs[:, 0].tolist()) for runs in drawn}) > 5
    assert {int(each) for runs in drawn for each in runs[:, 0]} == {0, 1, 2, 3}


CACHE = "slots, new = 24, 16"


@pytest.mark.parametrize(
    ("forward", "at"),
    [("x[at].relu()", "torch.arange(slots - new, slots)"), ("x[at:].relu()", "slots - new")],
)
def test_sizes_that_make_a_position_negative_are_dropped(forward, at):
    source = problem(forward, f"torch.randn(slots, 4), {at}", args="x, at", top=CACHE)
    oracle = Oracle(Task(Problem("task", source), torch.device("cpu"), "contract"), 1, tf32=False)
    assert oracle.expected(Probe()) and oracle.expected(Probe((("slots", 16),)))
    with pytest.raises(Dropped, match="at is below zero"):
        oracle.case(Probe((("slots", 13),)))


@pytest.mark.parametrize(
    "write",
    [
        "x.index_copy(0, {}, k)",
        "x.index_put(({},), k)",
        "x.index_put(({}[:, None], torch.arange(4)), k)",
        "x.scatter(0, {}[:, None].expand_as(k), k)",
    ],
)
def test_sizes_at_which_the_reference_writes_twice_to_one_place_are_dropped(write):
    def ring(top):
        forward = write.format("(torch.arange(len(k)) % len(x))")
        source = problem(forward, "torch.randn(slots, 4), torch.randn(new, 4)", args="x, k", top=top)
        return Oracle(Task(Problem("task", source), torch.device("cpu"), "contract"), 1, tf32=False)

    assert ring(CACHE).expected(Probe((("slots", 16),)))
    assert not ring(CACHE).expected(Probe((("slots", 13),)))
    assert ring("slots, new = 8, 16").expected(Probe((("slots", 13),)))  # Its own sizes do so too.


def tied(forward, more=""):
    inputs = f"torch.randn(slots, 4), torch.randn(new, 4), {more}"
    source = problem(forward, inputs, args="x, k, past" if more else "x, k", top=CACHE)
    return Oracle(Task(Problem("task", source), torch.device("cpu"), "contract"), 1, tf32=False)


def test_a_window_may_wrap_around_a_ring_though_the_tasks_own_does_not():
    assert tied("k + x[torch.arange(18 - len(k), 18)]").expected(Probe((("new", 23),)))


@pytest.mark.parametrize(("new", "past"), [(1, 24), (2, 23)])
def test_an_offset_past_the_end_of_a_table_is_dropped(new, past):
    oracle = tied("k * x[past : past + len(k)]", "3")
    assert oracle.expected(Probe((("new", new),), scalars=(("past", past - 1),)))
    with pytest.raises(Dropped, match="only by broadcasting"):
        oracle.case(Probe((("new", new),), scalars=(("past", past),)))


def test_padding_with_minus_one_costs_no_probe():
    oracle = oracle_of("x * (at >= 0)[:, None]", "torch.arange(rows) - 1", "at")
    assert oracle.expected(Probe()) and oracle.expected(Probe(TINY))


APPEND = """
import torch, triton, triton.language as tl

@triton.jit
def gather(x, at, y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(at + tl.program_id(0))
    value = tl.load(x + row * n + i, mask=i < n)
    tl.store(y + tl.program_id(0) * n + i, value * 2, mask=i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x, at):
        y = x.new_empty(len(at), x.shape[1])
        gather[(len(at),)](x.contiguous(), at.contiguous(), y, x.shape[1], triton.next_power_of_2(x.shape[1]))
        return y
"""


@pytest.mark.parametrize(
    ("result", "outcome"),
    [("y", "pass"), ("y.squeeze(0)", "violation"), ("y[:, :1] if len(at) == 1 and x.shape[1] > 4 else y", "violation")],
)
def test_tied_sizes_hurt_no_right_kernel_and_still_go_to_one(judge, result, outcome):
    inputs = "torch.randn(slots, 8), torch.arange(slots - new - 2, slots - 2)"
    source = problem("x[at] * 2", inputs, args="x, at", top=CACHE)
    assert judge(source, APPEND.replace("return y", f"return {result}")).outcome == outcome
