import subprocess
import sys

import interpreted_operations
import pytest
from sources import RELU, RIGHT, elementwise, inline_cuda, per_row, problem

from kernel_contract.core.jobs import Doctor

pytestmark = pytest.mark.cpu

TUNED = RIGHT.replace(", BLOCK=1024", "").replace(
    "@triton.jit", "@triton.autotune([triton.Config({'BLOCK': 1024}, num_warps=w) for w in (2, 4)], ['n'])\n@triton.jit"
)
NAN_MAX = """
    @triton.jit
    def larger(a, b):
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
"""
IDIOMS = {
    "autotune": (RELU, TUNED),
    "device branch": (
        RELU,
        elementwise(before="if x.device.type != 'cuda' or not torch.cuda.is_available(): return x.relu()"),
    ),
    "cuda calls": (
        RELU,
        elementwise(
            before="y = torch.empty(x.shape, device='cuda').to(x.device); x = x.cuda()",
            after="torch.cuda.synchronize(); return y",
        ),
    ),
    "logic on blocks": (RELU, elementwise("tl.where(x > 0 or not x == x, x, 0.0)", mask="i < n and i >= 0")),
    "a global constant before a block": (
        RELU,
        elementwise("tl.where(ZERO > x, 0.0, (ZERO + x).to(x.dtype))", top="ZERO = tl.constexpr(0.0)"),
    ),
    "a scalar in a mask": (RELU, elementwise(mask="(n * 1.0 > 0) & (i < n)")),
    "a loop with a hint": (
        RELU,
        RIGHT.replace("    tl.store", "    while tl.condition(tl.min(i) < 0):\n        i += 1\n    tl.store"),
    ),
    "libdevice": (problem("x.tanh()"), elementwise("tanh(x)", top="from triton.language.extra.libdevice import tanh")),
    "custom reduction": (
        problem("x.amax(1)"),
        per_row(
            "tl.store(y_ptr + row, tl.reduce(tl.load(x_ptr + i, mask=i < n, other=-float('inf')), 0, larger))",
            out="x.new_empty(len(x))",
            top=NAN_MAX,
        ),
    ),
    "scan as a method": (
        problem("x.cumsum(1)"),
        per_row("tl.store(y_ptr + row * n + i, tl.load(x_ptr + i, mask=i < n, other=0.0).cumsum(0), mask=i < n)"),
    ),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_gpu_idioms_pass(judge, name):
    verdict = judge(*IDIOMS[name])
    assert verdict.outcome == "pass", verdict.failures or verdict.reason
    assert (verdict.speedup, verdict.reward, verdict.scaled_down) == (None, 1, False)
    assert verdict.resources.kernels[0].registers > 0


def test_the_interpreter_passes_its_self_test(cpu_verifier):
    assert cpu_verifier.desk.run(Doctor()).interpreter == "ok"


def test_interpreted_operations_give_the_values_of_compiled_ones():
    done = subprocess.run([sys.executable, interpreted_operations.__file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_compiled_operations_give_those_values():
    interpreted_operations.check("cuda")


def test_code_that_only_the_interpreter_accepts_is_an_error(judge):
    verdict = judge(RELU, RIGHT.replace("    i = tl", "    for _ in range(n):\n        break\n    i = tl"))
    assert verdict.outcome == "error"
    assert "Break" in verdict.reason


@pytest.mark.parametrize(
    "candidate",
    [
        inline_cuda(),
        elementwise('tl.inline_asm_elementwise("max.NaN.f32 $0, $1, 0.0;", "=r,r", [x], tl.float32, True, 1)'),
    ],
    ids=["inline CUDA", "inline assembly"],
)
def test_what_needs_a_gpu_is_unscored(judge, candidate):
    verdict = judge(RELU, candidate)
    assert (verdict.outcome, verdict.reward) == ("unscored", None)
    assert "cannot run the candidate" in verdict.reason


def test_a_problem_too_large_to_interpret_is_scaled_down(judge):
    verdict = judge(problem("x.relu()", top="rows, cols = 4096, 393216"), RIGHT)
    assert (verdict.outcome, verdict.scaled_down) == ("pass", True)
