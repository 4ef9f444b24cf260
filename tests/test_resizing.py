"""Which sizes, values and scalars the probes reach."""

import pytest
import torch
from sources import problem

from kernel_contract.core.calls import Script, run_model
from kernel_contract.core.landmarks import read_landmarks
from kernel_contract.core.probe import Probe
from kernel_contract.tasks import resizing
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.shapes import Shapes
from kernel_contract.tasks.task import Task


def load(*args, **options):
    return Task(Problem("p.py", problem(*args, **options)), torch.device("cpu"), "contract")


def sizes(task, shapes, name):
    return {task.shapes.values(shape)[name] for shape in shapes}


@pytest.mark.parametrize("width", [3, 100, 4096, 5000])
def test_sizes_reach_four_times_the_tasks_own(width):
    task = load("x.sum(1)", top=f"rows, cols = 2, {width}")
    assert 3.5 * width < max(sizes(task, task.plan((), 1 << 16).longer, "cols")) <= 4 * width


def test_a_task_that_is_scaled_down_still_fills_two_of_the_candidates_blocks():
    task = load("x.sum(2)", "torch.rand(a, b, length, 256)", top="a, b, length = 16, 16, 1024")
    plan = task.guide(task.plan(task.full_shape(), 1 << 16), read_landmarks("BLOCK = 128"), 0)
    assert 257 in sizes(task, plan.longer, "length")


@pytest.mark.gpu
def test_fixed_weights_leave_room_for_the_candidates_blocks():
    top = "tokens, k = 4096, 8192\ncontract = {'fixed': ['k']}"
    source = problem("x @ z", "torch.rand(tokens, k), torch.rand(k, k)", args="x, z", top=top)
    task = Task(Problem("p.py", source), torch.device("cuda"), "contract")
    plan = task.guide(task.plan((), task.battery), read_landmarks("BLOCK = 128"), 0)
    assert sizes(task, [plan.battery], "tokens") == {2}
    assert 257 in sizes(task, plan.longer, "tokens") and 129 in sizes(task, plan.guided, "tokens")


def test_lengths_keep_to_their_size_whatever_the_declared_bound():
    draws = "torch.rand(rows, cols), torch.randint(1, cols + 1, (rows, 1))"
    task = load("x * z", draws, args="x, z", top="rows, cols = 4, 64\ncontract = {'domain': {'z': (1, 1000)}}")
    assert task.inputs.draw(Probe((("cols", 7),), "highest"), 0)[1].unique().tolist() == [7]


def test_a_refused_size_gives_way_to_the_nearest_that_is_accepted():
    task = load("x.view(len(x), -1, 64).sum(2)")
    plan = task.plan((), 1 << 16)
    assert sizes(task, (plan.small, plan.ones, plan.odd), "cols") == {64, 576}
    assert max(sizes(task, plan.longer, "cols")) == 2048
    assert sizes(task, (plan.small, plan.ones, plan.odd), "rows") == {1, 3, 7}


def test_a_reference_that_reads_values_is_still_heard_when_it_refuses():
    task = load("x.view(-1, 32)[:, 0][x.view(-1, 32)[:, 1] > 0.5]", "torch.rand(n)", top="n = 256")
    plan = task.plan((), 1 << 16)
    assert {size % 32 for size in sizes(task, (plan.small, plan.odd, *plan.longer), "n")} == {0}


@pytest.mark.parametrize(
    ("forward", "inputs", "expected"),
    [
        ("x", "torch.rand([4, 4])", {"the 4 on axis -2": 4, "the 4 on axis -1": 4}),
        ("x / 12", "torch.rand(5, 12)", {"the 5 on axis -2": 5}),
        ("x", "torch.rand(rows, 3, 40)", {"rows": 8, "the 40 on axis -1": 40}),
    ],
)
def test_literal_dimensions_are_sizes(forward, inputs, expected):
    assert load(forward, inputs).shapes.sizes == expected


def test_a_small_literal_in_a_named_shape_is_part_of_the_task():
    task = load("x", "torch.rand(shape)", top="rows = 8\nshape = (rows, 2, 40)")
    assert task.shapes.sizes == {"rows": 8, "shape[2]": 40}


def test_a_literal_moves_with_the_constructor_and_the_bound_that_repeat_it():
    task = load(
        "self.linear(x).gather(1, labels)",
        "torch.rand(6, 20), torch.randint(20, (6, 1))",
        args="x, labels",
        init="self.linear = torch.nn.Linear(*sizes)",
        init_args="20, 20",
    )
    small = task.plan((), 1 << 16).small
    x, labels = task.inputs.draw(Probe(small, "highest"), 0)
    assert (x.shape, int(labels.max())) == ((3, 5), 4)
    assert task.build(small, None, 0)(x, labels).shape == (3, 1)


def test_a_candidates_own_numbers_guide_the_sizes():
    marks = read_landmarks("LIMIT = 3 * 100\nif n <= LIMIT or n % 24 == 0: f(BLOCK=1 << 7, grid=min(rows, 20))")
    assert (marks.limits, marks.moduli, marks.caps, marks.blocks) == ((300,), (24,), (20,), (128,))
    task = load("x.sum(1)")
    guided = task.guide(task.plan((), 1 << 16), marks, 0).guided
    assert {300, 301, 72, 129} <= sizes(task, guided, "cols")
    assert {20, 21} <= sizes(task, guided, "rows")


@pytest.mark.parametrize(
    ("top", "grid_height", "passed"),
    [("2**15, 2**15", 0, 2**31), ("49152, 64", 49152, 65535 * 64), ("2**14, 2**14", 1000, None)],
)
def test_grid_limits_and_32_bit_offsets_are_crossed_when_they_are_within_reach(top, grid_height, passed):
    shapes = load("x + 1", top=f"rows, cols = {top}").shapes
    vast = resizing.vast(shapes, read_landmarks(""), grid_height, (), 2**33)
    assert bool(vast) == bool(passed)
    assert all(passed < shapes.largest(shape) < 1.1 * passed for shape in vast)


def test_scalars_vary_but_for_sizes_axes_and_those_without_effect():
    source = problem(
        "(x * self.alpha + shift).cumsum(self.dim)[:, : self.keep]", "torch.rand(rows, cols), 1.0", args="x, shift"
    )
    source = source.replace("*sizes", "width, dim, keep, alpha=1.0, unused=2.0").replace(
        "return []", "return [cols, 1, 4]"
    )
    source = source.replace("pass", "self.dim, self.keep, self.alpha = dim, keep, alpha")
    task = Task(Problem("p.py", source), torch.device("cpu"), "contract")
    first, second = map(dict, task.plan((), 1 << 16).scalars)
    assert first.keys() == second.keys() == {"keep", "alpha", "shift"}
    assert first["alpha"] != first["shift"]
    assert task.arguments((), 0, (("alpha", 0.5),)) == ([512, 1, 4, 0.5], {})


@pytest.mark.parametrize(
    ("forward", "own", "domain", "expected"),
    [
        ("x * low + high", "0.2, 3.0", {"low": (0, 2)}, [("low", 1), ("low", 0), ("low", 2), ("high", 1)]),
        ("x.clamp(low, high)", "0.2, 0.5", {}, [("high", 1)]),
        ("(x / low).tanh() / (1 - high)", "0.5, 0.25", {"low": (0, None)}, [("low", 1)]),
        ("x[:, ::low] + high", "2, 1e-5", {"low": (1, 4096)}, [("low", 3), ("low", 1)]),
    ],
    ids=["bounds and one", "limits keep their order", "no singularity", "integers within reach"],
)
def test_each_scalar_goes_alone_to_where_a_special_path_may_be(forward, own, domain, expected):
    top = f"rows, cols = 4, 16\ncontract = {{'domain': {domain}}}"
    task = load(forward, f"torch.rand(rows, cols), {own}", args="x, low, high", top=top)
    assert [pair for (pair,) in task.plan((), 1 << 16).extremes] == expected


def test_masks_and_lengths_reach_both_ends_and_constant_ones_vary():
    inputs = "torch.rand(n) > 0.5, torch.randint(2, 9, (n,)), torch.ones(n, dtype=torch.bool), torch.full((n,), 7)"
    task = load(
        "a * b * mask * lengths * state", f"{inputs}, torch.zeros(n)", args="a, b, mask, lengths, state", top="n = 200"
    )

    def distinct(values):
        return [set(x.tolist()) for x in task.inputs.draw(Probe(values=values), 0)]

    assert distinct("lowest")[:4] == [{False}, {2}, {False}, {7}]
    assert distinct("highest")[:4] == [{True}, {8}, {True}, {7}]
    assert distinct("varied")[2:4] == [{False, True}, set(range(1, 8))]
    assert (len(distinct("own")[4]), len(distinct("signed")[4])) == (1, 200)


@pytest.mark.parametrize(
    ("integers", "reversed_too"),
    [
        ([[5, 1, 3]], True),
        ([[4, 5, 6]], True),
        ([[2, 1, 1], [[7, 8], [9, -1], [6, -1]]], True),
        ([[0, 2, 7]], False),
        ([[1, 1, 2], [[9, -1], [6, -1], [7, 8]]], False),
        ([[5, 1, 3], [4, 0, 2, 1]], False),
    ],
)
def test_a_forward_before_the_backward_gets_other_integers_only_where_they_stay_valid(integers, reversed_too):
    given, calls = list(map(torch.tensor, integers)), []

    def model(x, *others):
        calls.append([each.tolist() for each in others])
        return 2 * x

    run_model(model, [torch.ones(3), *given], [torch.ones(3)], Script("interleaved"))
    assert calls == [integers, [each[::-1] if reversed_too else each for each in integers]]


@pytest.mark.parametrize("mask", ["torch.rand(rows, cols) > 0.3", "torch.zeros(rows, cols).masked_fill(ODD, -1e9)"])
def test_huge_inputs_meet_a_mask_that_leaves_one_element_in_each_row(mask):
    mask = mask.replace("ODD", "torch.arange(cols) % 2 == 1")
    task = load("x + z", f"torch.randn(rows, cols), {mask}", args="x, z", top="rows, cols = 4, 200")
    x, z = task.inputs.draw(Probe((), "huge_lowest"), 0)
    assert (z if z.dtype == torch.bool else z == 0).nonzero().tolist() == [[0, 199], [1, 0], [2, 199], [3, 0]]
    assert x.abs().median() > 1e5


def test_a_size_that_the_constructor_refuses_is_never_tried_on_real_weights():
    init = "if not torch.empty(1).is_meta:\n    raise KeyboardInterrupt\nself.norm = torch.nn.GroupNorm(8, *sizes)"
    shapes = Shapes(Problem("p.py", problem("self.norm(x)", init=init, init_args="cols")))
    assert shapes.elements((("cols", 12),)) is None and shapes.elements((("cols", 16),))


def test_a_constructor_may_read_a_value_or_exit_at_other_sizes_alone():
    init = "if sizes[0] == 7:\n    raise SystemExit\nif sizes[0] != 512:\n    torch.ones(1).item()"
    shapes = Shapes(Problem("p.py", problem("x", init=init, init_args="cols")))
    assert "cols" in shapes.sizes and shapes.elements((("cols", 7),)) is None


@pytest.mark.parametrize(
    ("text", "count"), [("n == 1", 2), ("n > 1", 2), ("n < 2", 2), ("n >> 1 << 2", 0), ("n == 1.5 or n == 16", 0)]
)
def test_a_test_for_one_puts_each_size_at_one_on_its_own(text, count):
    task = load("x.relu()", top="rows, cols = 12, 20")
    guided = task.guide(task.plan((), task.battery), read_landmarks(text), 0).guided
    at_one = [sizes for sizes in map(task.shapes.values, guided) if 1 in sizes.values()]
    assert sum(sizes["rows"] <= 12 and sizes["cols"] <= 20 for sizes in at_one) == count


def guided_sizes(text):
    task = load("x.relu()", "torch.rand(heads, new, cached)", top="heads, new, cached = 2, 3, 20")
    guided = task.guide(task.plan((), task.battery), read_landmarks(text), 0).guided
    return [tuple(task.shapes.values(shape).values()) for shape in guided]


@pytest.mark.parametrize("text", ["if new == 1: pass", "scale.squeeze()"])
def test_a_test_for_one_leaves_each_size_long_among_ones(text):
    assert {(7, 1, 1), (1, 11, 1), (1, 1, 79)} <= set(guided_sizes(text))


@pytest.mark.parametrize(
    ("text", "tried"),
    [
        ("if new == cached: pass", True),
        ("y = x.T if x.shape != (a, b) else x", True),
        ("assert k == other\nif x.dtype == torch.half or n % 2 == 0: pass", False),
    ],
)
def test_a_test_for_equality_makes_the_sizes_equal(text, tried):
    assert ((4, 4, 4) in guided_sizes(text)) == tried


def test_a_size_that_would_only_be_broadcast_stays_with_its_twin():
    task = load("x * z", "torch.rand(rows, cols), torch.rand(gains)", args="x, z", top="rows, cols, gains = 12, 20, 20")
    assert resizing.each_at_one(task.shapes, ()) == ((("rows", 1),),)


WIDTH = "rows, width = 12, 4"
TABLE = "torch.rand(rows, cols), torch.rand(slots, cols)"


@pytest.mark.parametrize(
    ("forward", "bad", "good"),
    [
        ("x + z[: len(x)]", {"slots": 1}, {"slots": 1, "rows": 1}),
        ("x[:, None, None] @ z[: len(x), None, :, None]", {"slots": 1}, {"rows": 1}),
        ("z.clone()[24 : 24 + len(x)].copy_(x).sum() + x", {"slots": 1, "rows": 1}, {"slots": 25, "rows": 1}),
    ],
)
def test_a_shape_that_only_broadcasting_allows_is_refused(forward, bad, good):
    top = "rows, cols, slots = 12, 20, 40"
    shapes = load(forward, TABLE, args="x, z", top=top).shapes
    assert shapes.elements(tuple(good.items())) and not shapes.elements(tuple(bad.items()))
    listed = load(forward, TABLE, args="x, z", top=f"{top}\ncontract = {{'shapes': [{bad}]}}").shapes
    assert listed.elements(tuple(bad.items()))


def test_broadcasting_that_the_task_itself_does_is_kept():
    shapes = load("x - x.mean(0, keepdim=True)", top="rows, cols = 1, 20").shapes
    assert shapes.elements((("rows", 4),)) and shapes.elements((("cols", 1),))


def test_a_shift_by_one_token_is_tried_with_one_token():
    assert load("x.clone()[1:].copy_(x[:-1] * x[:1]).sum() + x").shapes.elements((("rows", 1),))


def test_a_size_that_empties_an_input_is_refused():
    shapes = load("torch.cat([z, x])", "torch.rand(rows, 8), torch.rand(width - 1, 8)", args="x, z", top=WIDTH).shapes
    assert shapes.elements((("width", 2),)) and not shapes.elements((("width", 1),))


def test_grouped_heads_get_one_shared_head():
    heads = "torch.rand(3, heads, 8), torch.rand(3, shared, 8)"
    task = load("x * z.repeat_interleave(x.shape[1] // z.shape[1], 1)", heads, args="x, z", top="heads, shared = 4, 2")
    found = map(task.shapes.values, resizing.each_at_one(task.shapes, task.plan((), task.battery).odd))
    assert any(each["shared"] == 1 < each["heads"] for each in found)
