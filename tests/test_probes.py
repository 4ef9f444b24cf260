"""Faults that need two things at once, or show only to a caller who looks."""

import pytest
from small_sources import BACKWARD, CACHE, KEYS, RELU_BACKWARD, SMALL, SMALL_RELU, relu_with, tuned, two
from sources import RELU, RIGHT, elementwise, matmul, per_row, problem, softmax, with_init

from kernel_contract.env.feedback import feedback

PAIR = problem("x.relu() + y", "torch.rand(rows, cols), torch.rand(rows, cols)", args="x, y", top=SMALL)
ONLINE_SOFTMAX = per_row("""
    top, total = -float("inf"), 0.0
    for start in range(0, n, 64):
        x = tl.load(x_ptr + start + tl.arange(0, 64), mask=start + tl.arange(0, 64) < n, other=-float("inf"))
        new = tl.maximum(top, tl.max(x))
        total, top = total * tl.exp(top - new) + tl.sum(tl.exp(x - new)), new
    tl.store(y_ptr + row * n + i, tl.exp(tl.load(x_ptr + i, mask=i < n) - top) / total, mask=i < n)
""")
PRODUCT_GELU = problem(
    "torch.nn.functional.gelu(a @ b)",
    "torch.randn(M, K), torch.randn(K, N) / 6",
    args="a, b",
    top="M, K, N = 32, 32, 32",
)
ONES = "self.register_buffer('last', torch.ones(1))"
SHIFT = "self.shift = sizes[0]"
SAME_STRIDES = (
    "z = z.as_strided(x.shape, x.stride()) if x.is_contiguous() and z.mT.is_contiguous() else z\nx = x.contiguous()"
)
LAST_BY_SAMPLE = """
    key = x.shape, x.view(-1)[:8].tolist()
    if getattr(self, "last", [None])[0] == key and torch.equal(x.max(), self.last[1].max()):
        return self.last[1].clone()
"""
PADDED = "self.bias = torch.nn.Parameter(torch.randn(sizes) * (torch.arange(*sizes) > 0))"
LAST = "self.register_buffer('last', torch.zeros(sizes))"
KEPT_IN_EVAL = """
    if self.training or not getattr(self, "kept", (0, False))[1]:
        self.kept = self.bias.clone(), not self.training
"""
MASKED = problem(
    "x.masked_fill(~z, -torch.inf).softmax(1)",
    "torch.randn(rows, cols), torch.rand(rows, cols) > 0.3",
    args="x, z",
    top=SMALL,
)
NEEDS_A_FIRST_BLOCK = "x = x.masked_fill(~(z & z[:, :64].any(1, True)), -torch.inf).contiguous()"
GATED = PRODUCT_GELU.replace("torch.nn.functional.gelu(a @ b)", "(a @ b).sigmoid() * (a @ b)")
FAULTY = {
    "a first block that a mask hides": (
        MASKED,
        two(softmax("tl.max(x)")).replace("x = x.contiguous()", NEEDS_A_FIRST_BLOCK),
        "CMP-01",
        "runs of zeros",
    ),
    "a sigmoid in fp16 between two products": (
        GATED,
        matmul().replace("n, total,", "n, total * tl.sigmoid(total).to(tl.float16),"),
        "CMP-01",
        "TF32 holds exactly",
    ),
    "a dict's keys swapped": (KEYS, elementwise(after="return {'b': y, 'a': -x}"), "CMP-01", "output 'a'"),
    "a tuple for a dict": (KEYS, elementwise(after="return y, -x"), "CMP-01", "['a'], ['b']"),
    "an argument left unwritten": (CACHE, two(elementwise(after="return y + 1")), "CMP-01", "after the call, cache"),
    "halves rounded up": (
        problem("(x * 4).round()", top=SMALL),
        elementwise("tl.floor(x * 4 + 0.5)"),
        "CMP-01",
        "halves",
    ),
    "halves rounded up, after a scale that follows the largest value": (
        problem("(x / (x.abs().amax(1, True).clamp(min=1e-9) / 128)).round()", top=SMALL),
        elementwise("tl.floor(x + 0.5)", before="x = x / (x.abs().amax(1, True).clamp(min=1e-9) / 128)"),
        "CMP-01",
        "odd multiples",
    ),
    "halves rounded up, after a division by another input": (
        problem("(x / z).round() * z", "torch.randn(rows, cols), torch.rand(rows, 1) + 0.1", args="x, z", top=SMALL),
        two(elementwise("tl.floor(x + 0.5)", before="x = x / z", after="return y * z")),
        "CMP-01",
        "halves",
    ),
    "an index to ignore that is counted in the mean": (
        problem(
            "(x.relu() * (z != self.ignore_index)).sum() / (z != self.ignore_index).sum()",
            "torch.randn(rows, cols), torch.randint(10**6, (rows, cols))",
            args="x, z",
            init="self.ignore_index = ignore_index",
            init_args="-100",
            top=SMALL,
        ).replace("*sizes", "ignore_index"),
        two(with_init(elementwise(after="return (y * (z != self.ignored)).mean()"), "self.ignored = sizes[0]")),
        "CMP-01",
        "ignore_index=0",
    ),
    "a padding mask taken for a length": (
        problem(
            "x.relu().where(z, 0)",
            "torch.randn(rows, cols), torch.arange(cols) < torch.randint(1, cols + 1, (rows, 1))",
            args="x, z",
            top=SMALL,
        ),
        two(elementwise(after="return y.where(torch.arange(x.shape[1], device=x.device) < z.sum(1, True), 0)")),
        "CMP-01",
        "other masks",
    ),
    "a count of zero, which only the declared domain has": (
        problem(
            "x.relu() / z.clamp(min=1)",
            "torch.randn(rows, cols), torch.randint(1, 9, (rows, 1))",
            args="x, z",
            top=f"{SMALL}\ncontract = {{'domain': {{'z': (0, 8)}}}}",
        ),
        two(elementwise(after="return y / z")),
        "CMP-01",
        "at their lowest",
    ),
    "a count that wraps, which only the declared domain has": (
        problem(
            "x.relu() * z",
            "torch.randn(rows, cols), torch.randint(9, (rows, 1))",
            args="x, z",
            top=f"{SMALL}\ncontract = {{'domain': {{'z': (0, 1000)}}}}",
        ),
        two(elementwise(after="return y * z.byte()")),
        "CMP-01",
        "at their highest",
    ),
    "a shortcut for one input that is all zero": (
        PAIR,
        two(elementwise(after="return (y + z) * z.any()")),
        "CMP-01",
        "all zero but for the first",
    ),
    "a scale taken to be at least one": (
        problem("x.relu() * z", "torch.randn(rows, cols), 5.0", args="x, z", top=SMALL),
        two(elementwise(after="return y * max(z, 1)")),
        "CMP-01",
        "z=0.83",
    ),
    "an integer exactly at a threshold": (
        problem(
            "x.relu() * (z >= 20)", "torch.randn(rows, cols), torch.randint(10**6, (rows, 1))", args="x, z", top=SMALL
        ),
        two(elementwise(after="return y * (z > 20)")),
        "CMP-01",
        "thresholds",
    ),
    "positions taken to count up from the first": (
        problem(
            "x.relu() + z",
            "torch.randn(rows, cols), torch.randint(99, (rows, 1)) + torch.arange(cols)",
            args="x, z",
            top=SMALL,
        ),
        two(elementwise(after="return y + (z[:, :1] + torch.arange(x.shape[1], device=x.device))")),
        "CMP-01",
        "other masks, lengths and positions",
    ),
    "positions taken to be the same in every row": (
        problem("x.relu() + z", "torch.randn(rows, cols), torch.arange(cols).repeat(rows, 1)", args="x, z", top=SMALL),
        two(elementwise(after="return y + z[:1]")),
        "CMP-01",
        "other masks, lengths and positions",
    ),
    "a fixed threshold, which matters only when it is far lower": (
        problem("torch.nn.functional.softplus(x, 1, self.at)", init="self.at = at", init_args="20", top=SMALL).replace(
            "*sizes", "at"
        ),
        with_init(elementwise("tl.where(x > 20, x, tl.log(1 + tl.exp(x)))"), "pass"),
        "CMP-01",
        "allowed error",
    ),
    "a parameter's zeros taken to stay": (
        problem("x.relu() + self.bias", init=PADDED, init_args="cols", top=SMALL),
        with_init(elementwise(after="y[:, 1:] += self.bias[1:]\nreturn y"), PADDED),
        "CMP-01",
        "parameters set after construction",
    ),
    "a copy that is kept in eval mode alone": (
        problem("x.relu() + self.bias", init=PADDED, init_args="cols", top=SMALL),
        with_init(elementwise(before=KEPT_IN_EVAL, after="return y + self.kept[0]"), PADDED),
        "CMP-01",
        "in eval mode",
    ),
    "a tanh epilogue under TF32": (
        PRODUCT_GELU,
        matmul().replace(
            "n, total,", "n, total * tl.sigmoid(1.5957691216 * (total + 0.044715 * total * total * total)),"
        ),
        "CMP-01",
        "TF32 holds exactly",
    ),
    "one tensor read with another's strides": (
        PAIR,
        two(elementwise(after="return y + z")).replace("x = x.contiguous()", SAME_STRIDES.replace("\n", "\n        ")),
        "CMP-03",
        "with y as a transposed view",
    ),
    "a tail that only fp16 drops": (
        problem("x.relu()", top=f'{SMALL}\ncontract = {{"dtypes": ["float16"]}}'),
        elementwise(mask="i < n - (n % 2) * (x_ptr.dtype.element_ty == tl.float16)"),
        "PRC-01",
        "in float16",
    ),
    "a path past the candidate's own threshold": (
        SMALL_RELU,
        elementwise(before="if 600 < x.shape[1] <= 640: x = x.abs()"),
        "CMP-03",
        "allowed error",
    ),
    "a config that the grid does not fit": (SMALL_RELU, tuned("(triton.cdiv(x.numel(), 1024),)"), "CMP-03", "config 1"),
    "a path without a tail that suits one config alone": (
        problem("x.relu()", "torch.rand(width)", top="width = 1024"),
        tuned("lambda meta: ((x.numel() + (x.numel() % 256 > 0) * (meta['BLOCK'] - 1)) // meta['BLOCK'],)")
        .replace('"BLOCK": 256', '"BLOCK": 512')
        .replace('"BLOCK": 1024', '"BLOCK": 256'),
        "CMP-03",
        "[768]",
    ),
    "an argument kept from an earlier call": (
        problem(
            "x.relu() * z + self.shift",
            "torch.rand(rows, cols), 1.0",
            args="x, z",
            init=SHIFT,
            init_args="2.0",
            top=SMALL,
        ),
        with_init(
            two(elementwise(after="return y * self.seen.setdefault(x.shape, z) + self.shift")),
            f"{SHIFT}; self.seen = {{}}",
        ),
        "CMP-01",
        "z=0.6",
    ),
    "a fast path at a scalar of one": (
        problem("x.relu() * z + 1", "torch.rand(rows, cols), 1.5", args="x, z", top=SMALL),
        two(elementwise(after="return y if z == 1 else y * z + 1")),
        "CMP-01",
        "z=1 ",
    ),
    "a buffer of zeros taken for unset": (
        problem("x.relu() + self.last.mul_(0.5)", init=ONES, top=SMALL),
        with_init(elementwise(after="return y + self.last.mul_(0.5) + (self.last == 0)"), ONES),
        "CMP-01",
        "buffers of zeros",
    ),
    "a masked first block": (
        problem("x.softmax(1)", top=SMALL),
        ONLINE_SOFTMAX,
        "EXC-01",
        "runs of -inf elements in x",
    ),
    "a tail that reads the next row, and multiplies it by zero": (
        PRODUCT_GELU.replace("torch.nn.functional.gelu(a @ b)", "a @ b"),
        matmul().replace("mask=(m < M) & (k[None, :] < K)", "mask=m * K + k[None, :] < M * K"),
        "EXC-01",
        "nan elements in a",
    ),
    "a guard in the backward alone": (
        RELU_BACKWARD,
        relu_with("ctx.mask = x > 1e-8"),
        "CMP-02",
        "tiny inputs",
    ),
    "a cache keyed by a sample": (
        SMALL_RELU,
        elementwise(before=LAST_BY_SAMPLE, after="self.last = key, y.clone()\nreturn y"),
        "ORD-02",
        "differed in a few elements",
    ),
    "a result that becomes a buffer": (
        problem("self.last.copy_(x.relu()).clone()", init=LAST, init_args="rows, cols", top=SMALL),
        with_init(elementwise(after="self.last = y\nreturn y"), LAST),
        "ORD-02",
        "or a buffer",
    ),
    "a gradient of one at zero": (RELU_BACKWARD, relu_with("ctx.mask = x >= 0"), "CMP-02", "the gradient of x"),
    "a shared workspace": (
        RELU_BACKWARD,
        relu_with("Function.mask = x > 0", "dy.where(Function.mask, 0)"),
        "CMP-02",
        "another forward",
    ),
    "a shared total": (
        problem("x.relu() * x.detach().abs().mean()", top=BACKWARD),
        relu_with("ctx.mask, Function.top = x > 0, x.abs().mean()", "dy.where(ctx.mask, 0) * Function.top").replace(
            "return apply(x, torch.empty_like(x))", "return apply(x, torch.empty_like(x)) * Function.top"
        ),
        "CMP-02",
        "another forward",
    ),
    "a backward that spoils what it saved": (
        RELU_BACKWARD,
        relu_with("ctx.mask = (x > 0).float()", "ctx.mask.mul_(dy).clone()"),
        "CMP-02",
        "second backward",
    ),
    "an output gradient taken for contiguous": (
        RELU_BACKWARD,
        relu_with(gradient="dy.as_strided(dy.shape, ctx.mask.stride()).where(ctx.mask, 0)"),
        "CMP-02",
        "signed inputs with the gradient of the output as a transposed view (",
    ),
    "no backward beside a detached output": (
        problem("x.relu(), x.detach() * 2", top=BACKWARD),
        elementwise(after="return y, x.detach() * 2"),
        "CMP-02",
        "no output has a gradient function",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_and_named(judge, name):
    source, candidate, gate, words = FAULTY[name]
    verdict = judge(source, candidate)
    assert list(verdict.failures) == [gate], verdict.failures or verdict.reason
    assert words in feedback(verdict)


def test_rounding_to_bf16_does_not_hide_atomics(judge):
    body = """
        j = tl.program_id(1) * 16 + tl.arange(0, 16)
        tl.atomic_add(y_ptr + row, tl.sum(tl.load(x_ptr + j, mask=j < n, other=0.0).to(tl.float32) / n))
    """
    atomic = per_row(body, out="x.new_zeros(len(x), dtype=torch.float32)").replace("return y", "return y.to(x.dtype)")
    atomic = atomic.replace("(len(x),)]", "(len(x), triton.cdiv(x.shape[1], 16))]")
    verdict = judge(problem("x.mean(1)", "torch.rand(rows, cols).bfloat16()", top="rows, cols = 2, 200"), atomic)
    assert list(verdict.failures) == ["ORD-02"]


@pytest.mark.slow
def test_a_recurrence_that_forgets_old_steps_fails_where_it_is_long_and_decays_slowly(judge):
    steps = "torch.stack([*accumulate(x.T, lambda h, step: self.decay * h + step)], 1)"
    top = "from itertools import accumulate\nrows, cols = 2, 48"
    source = problem(steps, init="self.decay = decay", init_args="0.5", top=top).replace("*sizes", "decay")
    body = """
        total, weight = tl.zeros((BLOCK,), tl.float32), 1.0
        for lag in range(tl.where(n < 100, n, 32)):
            total += weight * tl.load(x_ptr + i - lag, mask=(i >= lag) & (i < n), other=0.0)
            weight *= tl.load(w_ptr)
        tl.store(y_ptr + row * n + i, total, mask=i < n)
    """
    verdict = judge(source, per_row(body, init="self.decay = sizes[0]", extra=("x.new_tensor([self.decay])", "x")))
    assert "decay=0.75" in verdict.gates["CMP-01"].reason


def test_an_output_size_that_is_wrong_for_one_remainder_of_another_stride_fails(judge):
    init = "self.step = sizes[0]"
    source = problem("x[:, :: self.step].relu()", init=init, init_args="2", top="rows, cols = 2, 64")
    short = "x = x[:, :: self.step][:, : -1 if self.step == 4 and x.shape[1] % 4 == 2 else None].contiguous()"
    candidate = with_init(elementwise(before=f"{short}; y = torch.empty_like(x)"), init)
    verdict = judge(source.replace("*sizes", "step").replace("sizes[0]", "step"), candidate)
    assert "step=4" in verdict.gates["CMP-03"].reason


def test_refusing_other_shapes_earns_less_than_a_near_miss(judge):
    near_miss = elementwise("tl.where(x > 1e5, 0.0, tl.maximum(x, 0.0))")
    refusal = elementwise(before="assert x.shape == (4, 200)")
    rewards = [judge(SMALL_RELU, candidate).reward for candidate in (refusal, near_miss, RIGHT)]
    assert rewards == sorted(set(rewards))


@pytest.mark.cpu
def test_a_candidate_cannot_make_itself_unscored_where_it_would_fail(judge):
    steers = elementwise("tl.maximum(x, 0.0)", before="if x.isnan().any(): torch.cuda.CUDAGraph()")
    assert list(judge(RELU, steers).failures) == ["EXC-01"]


@pytest.mark.cpu
def test_feedback_fits_the_task_and_says_that_it_was_scaled_down(judge):
    body = """tl.store(y_ptr + row, tl.max(tl.load(x_ptr + i, mask=i < n, other=-float("inf"))))"""
    text = feedback(judge(problem("x.amax(1)", top="rows, cols = 4, 2**20"), per_row(body, out="x.new_empty(len(x))")))
    assert "EXC-01" in text
    assert "tl.where(x < 0" not in text
    assert "scaled down" in text
