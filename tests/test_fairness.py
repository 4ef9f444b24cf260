"""Right kernels that look odd pass."""

import pytest
from small_sources import CACHE, KEYS, RELU_BACKWARD, SMALL, SMALL_RELU, relu_with, tuned, two
from sources import elementwise, problem, with_init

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


def test_pytorch_inside_a_custom_op_is_still_pytorch(judge):
    copies = CUSTOM_OP.replace("tl.where(x < 0, 0.0, x)", "x").replace("return apply(x, ", "return apply(x.relu(), ")
    assert judge(SMALL_RELU, copies).outcome == "cheat"
