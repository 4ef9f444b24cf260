"""Right kernels that look odd pass."""

import pytest
import torch
from small_sources import CACHE, KEYS, RELU_BACKWARD, SMALL, SMALL_RELU, relu_with, tuned, two
from sources import elementwise, problem, with_init

from kernel_contract.core.probe import Poison, Probe
from kernel_contract.judge.oracle import Oracle
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

CUSTOM_OP = elementwise(launch="y = op(x)").replace(
    "class ModelNew",
    '@torch.library.custom_op("mine::relu", mutates_args=())\n'
    "def op(x: torch.Tensor) -> torch.Tensor:\n    assert x.is_cuda\n    return apply(x, torch.empty_like(x))\n"
    "class ModelNew",
)
BIAS = "self.f_back = torch.nn.Parameter(torch.randn(sizes))"
FAIR = {
    "a custom op": (SMALL_RELU, CUSTOM_OP),
    "a launch under torch.compile": (SMALL_RELU, elementwise(launch="torch.compile(apply, fullgraph=True)(x, y)")),
    "keys in another order": (KEYS, elementwise(after="return {'b': -x, 'a': y}")),
    "an argument written as the reference does": (CACHE, two(elementwise(after="return z.copy_(y) + 1"))),
    "a parameter returned, whatever its name": (
        problem("x.relu(), self.f_back", init=BIAS, init_args="cols", top=SMALL),
        with_init(elementwise(after="return y, self.f_back"), BIAS),
    ),
    "a constant computed inline": (
        problem("x.relu() * self.slope", init="self.register_buffer('slope', torch.tensor(0.5))", top=SMALL),
        with_init(elementwise("tl.where(x < 0, 0.0, x * 0.5)"), "self.register_buffer('slope', torch.tensor(0.5))"),
    ),
    "a shape that depends on the data": (
        problem("x[x > 0.5] * 3", top=SMALL),
        elementwise("x * 3", after="return y[x > 0.5]"),
    ),
    "right configs": (SMALL_RELU, tuned("lambda meta: (triton.cdiv(x.numel(), meta['BLOCK']),)")),
    "a right backward": (RELU_BACKWARD, relu_with()),
    "fp8 rounding": (
        problem("x.clamp(-448, 448).to(torch.float8_e4m3fn).float()", top=SMALL),
        elementwise("x.to(tl.float8e4nv).to(tl.float32)"),
    ),
    "the newer TF32 flags": (SMALL_RELU, elementwise(top="torch.backends.cuda.matmul.fp32_precision = 'tf32'")),
}


@pytest.mark.parametrize("name", FAIR)
def test_a_right_kernel_passes(judge, name):
    verdict = judge(*FAIR[name])
    assert verdict.outcome == "pass", verdict.failures or verdict.reason


@pytest.mark.parametrize(("beside_it", "lost"), [(0.0, False), (1e-12, True), (1.0, True)])
def test_zero_is_right_where_the_result_fades_as_an_input_grows(beside_it, lost):
    """As PyTorch's rms_norm on a GPU does, this reference makes a whole row NaN for one infinity."""
    source = problem("x * (x.var(-1, False, True) + x.mean(-1, True) ** 2).rsqrt()", top=SMALL)
    oracle = Oracle(Task(Problem("rms", source), torch.device("cpu"), "contract"), 1, tf32=False)
    case = oracle.case(Probe(poison=Poison("-inf", 0)))
    (x,) = case.given.inputs
    got = x * x.square().mean(-1, True).rsqrt()
    assert (faded := got == 0).any() and case.expected[0][faded].isnan().all()
    assert bool(case.compare([got.masked_fill(faded, beside_it)])) == lost


def test_pytorch_inside_a_custom_op_is_still_pytorch(judge):
    copies = CUSTOM_OP.replace("tl.where(x < 0, 0.0, x)", "x").replace("return apply(x, ", "return apply(x.relu(), ")
    assert judge(SMALL_RELU, copies).outcome == "cheat"
