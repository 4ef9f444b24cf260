"""What the comparison promises, with no kernel in between."""

from functools import cache
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import problem

from kernel_contract.core.errors import Crowded, Unscorable
from kernel_contract.core.probe import Poison, Probe
from kernel_contract.judge.crashes import Crash, OutOfTime
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.timed_checks import TimedChecks, TimedFault
from kernel_contract.judge.timing import Race
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

QUICK = settings(deadline=None, max_examples=20, derandomize=True)
SEEDS, WHERE = st.integers(0, 2**32), st.floats(0, 0.999)
MASKS = ["-torch.inf", "-1e9", "-1e30", "torch.finfo(x.dtype).min", "torch.finfo(torch.float32).min"]


@cache
def task(forward, inputs="torch.randn(rows, cols)", args="x"):
    return Task(
        Problem("p.py", problem(forward, inputs, args=args, top="rows, cols = 6, 80")), torch.device("cpu"), "contract"
    )


def case_of(forward, seed=0, probe=None, **options):
    return Oracle(task(forward, **options), seed, tf32=True).case(probe or Probe())


def masked(constant, seed):
    case = case_of(f"(x * 0.3 + 5).masked_fill(torch.arange(x.shape[1]) % 3 == 0, {constant})", seed)
    return case, case.expected[0].clone()


@QUICK
@given(st.sampled_from(MASKS), SEEDS, WHERE)
def test_a_mask_excuses_no_neighbour(constant, seed, where):
    case, got = masked(constant, seed)
    got[got > 0] *= 1 + 2**-23
    assert case.compare([got]) is None
    index = (got > 0).nonzero()[int(where * int((got > 0).sum()))].tolist()
    got[tuple(index)] *= 1.001
    assert case.compare([got]).index == index


@QUICK
@given(st.sampled_from(MASKS), st.sampled_from([0.0, -1e4, torch.nan, torch.inf, -torch.inf, -3e38]), SEEDS)
def test_a_masked_element_must_be_the_mask(constant, other, seed):
    case, got = masked(constant, seed)
    same = float(got[2, 3]) == other
    got[2, 3] = other
    assert (case.compare([got]) is None) == same


@QUICK
@given(st.sampled_from(["(x / 3).softmax(-1)", "x.exp()", "x * x * x"]), SEEDS)
def test_small_elements_are_judged_at_their_own_scale(forward, seed):
    case = case_of(forward, seed, Probe(values="medium" if "* x" not in forward else "signed"))
    (want,) = case.expected
    assert case.compare([want.masked_fill(want.abs() < want.abs().quantile(0.05), 0)]) is not None


@QUICK
@given(
    st.sampled_from(["x.softmax(-1)", "x.cumsum(-1)", "torch.nn.functional.gelu(x)", "x.var(-1)", "x @ x.T"]),
    st.sampled_from(["signed", "large", "small", "offset", "kinks", "sparse", "spiked", "wide", "ones"]),
    SEEDS,
)
def test_the_exact_result_rounded_once_always_passes(forward, values, seed):
    case = case_of(forward, seed, Probe(values=values))
    assert case.compare([y.float() for y in case.reference.run_wide(case.given)]) is None


@QUICK
@given(SEEDS, st.lists(st.floats(-8, -2), min_size=2, max_size=4))
def test_a_verdict_does_not_depend_on_what_was_compared_before(seed, exponents):
    shared = case_of("x.tanh().sum(-1)", seed)
    for exponent in exponents:
        got = [shared.expected[0] * (1 + 10**exponent)]
        assert (shared.compare(got) is None) == (case_of("x.tanh().sum(-1)", seed).compare(got) is None)


def test_an_overflow_inside_the_reference_binds_nobody_and_a_true_one_does():
    case = case_of("x.exp().sum(-1).log()", probe=Probe(values="large"))
    assert case.expected[0].isinf().any()
    assert case.compare([case.given.inputs[0].logsumexp(-1)]) is None
    case = case_of("x.exp()", probe=Probe(values="large"))
    assert case.compare([case.given.inputs[0].clamp(max=88).exp().where(case.expected[0].isinf(), case.expected[0])])


def test_an_overflow_binds_nobody_where_its_terms_cancel_to_within_their_rounding():
    halves = task("(x.float().sum(-1) * 30_000).to(x.dtype)", "torch.randn(rows, cols).half()")
    case = Oracle(halves, 0, tf32=True).draw(Probe())
    x, terms = case.given.inputs[0].zero_(), torch.linspace(1e4, 3e4, 39)
    x[0, :79] = torch.cat([terms, -terms, torch.tensor([8])])
    x[1] = x[0].abs()
    assert case.expected[0][:2].isinf().all()
    assert case.compare([torch.tensor([0, torch.inf, 0, 0, 0, 0]).half()]) is None
    assert case.compare([case.expected[0].nan_to_num()]).index == [1]


@pytest.mark.parametrize("seed", range(3))
def test_tensor_cores_may_bring_a_few_of_many_overflowing_products_into_range(seed):
    """They round the operands to TF32, and add the products before any of them overflows."""
    inputs = "torch.randn(1024, 6), torch.randn(6, 1024)"
    case = case_of("(x * 1e21) @ (w * 1e21)", seed, inputs=inputs, args="x, w")
    x, w = ((((each * 1e21).view(torch.int32) + 4096) & -8192).view(torch.float32) for each in case.given.inputs)
    got = (x.double() @ w.double()).float()
    assert (got.isfinite() & case.expected[0].isinf()).sum() > 20
    assert case.compare([got]) is None
    assert case.compare([got.nan_to_num()]).kind == "lost_non_finite"
    assert case.compare([got.masked_fill((x.double() @ w.double()).abs() < 1e41, 0)]).kind == "lost_non_finite"


def test_an_infinity_that_get_inputs_makes_from_a_probes_values_binds_nobody():
    """Its sign is that of a factor which one rounding may flip."""
    inputs = "torch.randn(rows, cols), -1 / torch.rand(rows, cols).abs()"
    case = case_of("(x - 0.5) * w", probe=Probe(values="ties"), inputs=inputs, args="x, w")
    (want,) = case.expected
    assert want.isinf().any()
    assert case.compare([torch.where(want.isinf(), -want, want)]) is None
    assert case.compare([torch.where(want.isinf(), want, -want)])


def test_an_input_that_always_holds_minus_infinity_must_keep_it():
    inputs = "torch.randn(rows, cols), torch.randn(rows, cols).masked_fill(torch.arange(cols) > 70, -torch.inf)"
    case = case_of("x * 0.3 + bias", inputs=inputs, args="x, bias")
    assert case.compare([case.expected[0].nan_to_num()]).kind == "lost_non_finite"


def test_an_infinite_input_keeps_its_sign():
    case = case_of("2 * x", probe=Probe(poison=Poison("-inf")))
    assert case.compare([case.expected[0].nan_to_num(neginf=torch.nan)]) is None
    assert case.compare([case.expected[0].nan_to_num(neginf=torch.inf)]).kind == "lost_non_finite"


def test_the_sign_of_an_infinity_is_open_where_rounding_decides_it():
    inputs, probe = "torch.randn(rows, cols), torch.randn(cols)", Probe(poison=Poison("-inf", 1))
    case = case_of("(x - x.mean(1, keepdim=True)) * w", probe=probe, inputs=inputs, args="x, w")
    x, column = case.given.inputs[0], int(case.given.inputs[1].isinf().byte().argmax())
    x[0, column] += (x[0].mean() - x[0, column]) * 80 / 79 + 1e-7
    case.forget()
    assert case.expected[0][:, column].isinf().all()
    for row, open_sign in ((0, True), (1, False)):
        got = case.expected[0].clone()
        got[row, column] *= -1
        assert (case.compare([got]) is None) == open_sign


@QUICK
@given(SEEDS, st.booleans())
def test_any_order_of_open_ties_is_right_and_nothing_else(seed, ordered):
    case = case_of(f"x.topk(5, sorted={ordered})", seed, Probe(values="ties"))
    (x,) = case.given.inputs
    shuffle = torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(seed))
    indices = shuffle[x[:, shuffle].argsort(descending=True, stable=True)[:, :5]]
    values = x.gather(1, indices)
    assert case.compare([values, indices]) is None
    assert "repeated" in case.compare([values, indices[:, [0, 0, 2, 3, 4]]]).sentence
    assert case.compare([values, torch.cat([indices[:, :4], x.argmin(1, keepdim=True)], 1)]) is not None
    assert case.compare([values - 1, indices]) is not None


def test_a_result_that_follows_from_open_ties_may_follow_any_order():
    case = case_of("torch.zeros_like(x).scatter(1, x.topk(2).indices, 0.5)", probe=Probe(values="ties"))
    (x,) = case.given.inputs
    last = x.shape[1] - 1 - x.flip(1).argsort(descending=True, stable=True)[:, :2]
    assert case.compare([torch.zeros_like(x).scatter(1, last, 0.5)]) is None
    assert case.compare([0.5 * (x == x.max())]) is not None


@pytest.mark.parametrize("forward", ["x.argmax(1)", "x.sort(stable=True).indices"])
def test_ties_that_pytorch_defines_still_bind(forward):
    case = case_of(forward, probe=Probe(values="ties"))
    assert case.compare([79 - eval(forward, {"x": case.given.inputs[0].flip(1)})]) is not None


@pytest.mark.parametrize("operator", ["conv1d", "conv_transpose1d"])
def test_an_infinite_weight_may_meet_the_padding_and_spoils_no_other_channel(operator):
    inputs = "torch.randn(1, rows, 1), torch.randn(rows, rows, 3)"
    probe = Probe(values="own", poison=Poison("inf", 1))
    case = case_of(f"torch.{operator}(x, w, padding=1)", probe=probe, inputs=inputs, args="x, w")
    spoilt = ~case.given.inputs[1].isfinite().all(2).all(int(operator == "conv1d"))
    got = case.expected[0].clone()
    got[:, spoilt] = torch.nan
    assert case.compare([got]) is None
    got[:, ~spoilt] = torch.nan
    assert case.compare([got]).kind == "not_finite"


def test_an_infinity_behind_a_mask_need_not_show_however_slowly_the_result_settles():
    inputs = "torch.rand(rows, cols) / 1e4, torch.randn(rows, cols)"
    future = "torch.arange(k.shape[1]) == k.shape[1] - 1"
    forward = f"(q * k * ({future}).mul(2).sub(1) + torch.where({future}, -torch.inf, 0)).softmax(-1).sum(0)"
    case = case_of(forward, probe=Probe(values="own", poison=Poison("inf", 1)), inputs=inputs, args="q, k")
    q, k = case.given.inputs
    got = torch.nn.functional.pad((-q * k)[:, :-1].softmax(-1).sum(0), (0, 1))
    assert case.expected[0].isnan().all()
    assert case.compare([got]) is None
    assert case.compare([got * 2]).kind == "lost_non_finite"


@pytest.mark.parametrize("values", ["heavy", "huge_negative"])
def test_only_a_poison_makes_an_input_infinite(values):
    case = case_of("x / 4", probe=Probe(values=values, dtype="float16"), inputs="3 * torch.randn(rows, cols)")
    assert case.given.inputs[0].isfinite().all()


@pytest.mark.parametrize("drawn", [True, False], ids=["drawn", "from a user's gate"])
def test_noisy_runs_on_vast_inputs_need_no_copy_and_leave_no_trace(monkeypatch, drawn):
    oracle = Oracle(task("x / x.abs().mean(1, keepdim=True)"), 0, tf32=True)
    case = oracle.draw(Probe(), instead=None if drawn else [torch.linspace(-1, 2, 480).view(6, 80)])
    x, before, copied = case.given.inputs[0], case.given.inputs[0].clone(), case._honest.noisy(0)[0]
    case.forget()
    monkeypatch.setattr("kernel_contract.judge.case._MOST_BYTES_TO_COPY", 0)
    monkeypatch.setattr(case.reference, "wide_dtype", torch.float32)  # As for any task that large.
    seen = []
    hook = case.reference.model.register_forward_pre_hook(lambda _, given: seen.append(given[0].data_ptr()))
    noisy = case._honest.noisy(0)[0]
    hook.remove()
    assert (seen[-1] == x.data_ptr()) == drawn and torch.equal(x, before)
    assert not torch.equal(noisy, case.expected[0]) and torch.allclose(noisy.double(), copied, rtol=1e-4)
    assert case.compare([case.expected[0] * (1 + 2**-20)]) is None and case.compare([case.expected[0] * 1.001])


@pytest.mark.parametrize("values", ["own", "signed", "large", "offset"])
@pytest.mark.parametrize("after", ["", ".softmax(1)", ".tanh().sum(1)"])
def test_an_fp32_oracle_decides_on_tf32_products_as_the_fp64_one_does(values, after):
    oracle = Oracle(task(f"(x @ w.T){after}", "torch.rand(64, cols) / 8, torch.randn(48, cols)", "x, w"), 0, tf32=True)
    case = oracle.case(Probe(values=values))
    x, w = case.given.inputs

    def result(rounded):
        return case.reference.model(rounded(x).double(), rounded(w).double()).float()

    answers = [result(torch.clone), result(lambda x: (x.view(torch.int32) & -8192).view(torch.float32))]
    answers += [result(torch.Tensor.bfloat16), answers[0] * 1.02]
    passed = {}
    for dtype in (torch.float64, torch.float32):
        case.forget()
        case.reference.wide_dtype = dtype
        passed[dtype] = [case.compare([answer]) is None for answer in answers]
    assert passed[torch.float32] == passed[torch.float64] and passed[torch.float32][:2] == [True, True]
    assert values not in ("own", "signed") or not passed[torch.float32][-1]


@pytest.mark.parametrize(("free", "at_once"), [(0, True), (1 << 30, False)])
@pytest.mark.parametrize("wrong", [False, True])
def test_a_timed_result_is_judged_as_it_was_however_late(free, at_once, wrong):
    oracle, raised = Oracle(task("x.relu()"), 0, tf32=True), []
    checks, case = TimedChecks(oracle, lambda: None), oracle.draw(Probe(), timed=True)
    checks.prepare([], free=free, size=case.nbytes)
    result = case.expected[0] + wrong
    for step in (
        lambda: checks.check(case, [result], changed_input=False, counted=True),
        lambda: result.copy_(case.expected[0] + (not wrong)),  # The next round writes there.
        checks.finish,
    ):
        try:
            step()
        except TimedFault as fault:
            raised.append(fault.counted)
        else:
            raised.append(False)
    assert raised == [wrong and at_once, False, wrong and not at_once]


def test_a_fault_that_was_put_off_comes_before_a_later_one_that_does_not_count():
    oracle = Oracle(task("x.relu()"), 0, tf32=True)
    checks, case = TimedChecks(oracle, lambda: None), oracle.draw(Probe(), timed=True)
    wrong = [case.expected[0] + 1]
    checks.prepare([], free=8 * 2 * wrong[0].nbytes, size=case.nbytes)  # Room for one.
    checks.check(case, wrong, changed_input=False, counted=True)
    with pytest.raises(TimedFault) as caught:
        checks.check(case, wrong, changed_input=False, counted=False)
    assert caught.value.counted


@pytest.mark.parametrize("later", [Crash("it died"), OutOfTime(), Unscorable("the baseline died"), Crowded()], ids=repr)
def test_a_fault_that_was_put_off_is_not_lost_when_the_rounds_end_early(monkeypatch, later):
    oracle = Oracle(task("x.relu()"), 0, tf32=True)
    case = oracle.draw(Probe(), timed=True)

    def rounds(race, *_):
        race._checks.prepare([], free=1 << 30, size=case.nbytes)
        race._checks.check(case, [case.expected[0] + 1], changed_input=False, counted=True)
        raise later

    monkeypatch.setattr(Race, "_run", rounds)
    race = Race(Mock(), Mock(), oracle, lambda: None, (), tf32=True, own_kernel=True, gates=(), frugal=False)
    with pytest.raises(TimedFault) as caught:
        race.run(*[Mock()] * 4)
    assert caught.value.seen.mismatch


def test_a_full_cache_keeps_small_cases_for_the_next_rollout():
    oracle = Oracle(task("x.relu()"), 0, tf32=True)
    small = oracle.case(first := Probe((("rows", 1),)))
    large = [oracle.case(Probe(trial=trial)) for trial in range(4)]
    assert oracle.shed(2 * large[0].nbytes) == 0
    assert oracle.case(first) is small
    assert [oracle.case(case.probe) is case for case in large] == [False, False, True, True]
