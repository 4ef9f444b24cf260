"""Operations that some release of Triton's interpreter gets wrong, with the values that a compiled kernel gives.

As a script, this patches Triton and runs them on the CPU.
"""

import torch
import triton
import triton.language as tl

from kernel_contract.runner.cpu import interpreter
from kernel_contract.runner.launches import Launches


@triton.jit
def apply(X, Y, operation: tl.constexpr, N: tl.constexpr, M: tl.constexpr):
    tl.store(Y + tl.arange(0, M), operation(tl.load(X + tl.arange(0, N))))


@triton.jit
def loop_with_a_hint(x):
    left = tl.max(x)
    while tl.condition(left > 0, disable_licm=True):
        x, left = x * 2, left - 1
    return x


@triton.jit
def sum_of_masks(x):
    return (x > 0) + (x > 1)


@triton.jit
def difference_of_masks(x):
    return (x > 1) - (x > 0)


@triton.jit
def high_half(x):
    return tl.umulhi(x, x)


@triton.jit
def inverse(x):
    return ~x


@triton.jit
def error_of_a_square(x):
    return tl.fma(x, x, -1 - 2.0**-11)


@triton.jit
def fused_past_overflow(x):
    return tl.fma(x, 2.0, -x)


@triton.jit
def counts(x):
    return tl.histogram(x, 32)


CASES = [
    (loop_with_a_hint, torch.int32, [0, 1, 2, 3], [0, 8, 16, 24]),
    (sum_of_masks, torch.int32, [0, 1, 2, 3], [0, 1, 0, 0]),
    (difference_of_masks, torch.int32, [0, 1, 2, 3], [0, 1, 0, 0]),
    (high_half, torch.int32, [-1, 1 << 16], [-2, 1]),
    (high_half, torch.int64, [-1, 1 << 32], [-2, 1]),
    (inverse, torch.uint8, [0, 1], [255, 254]),
    (error_of_a_square, torch.float32, [1 + 2.0**-12, 1], [2.0**-24, -(2.0**-11)]),
    (fused_past_overflow, torch.float32, [2.0**127, 1], [2.0**127, 1]),
    (fused_past_overflow, torch.float16, [2.0**15, 1], [2.0**15, 1]),
    (fused_past_overflow, torch.bfloat16, [2.0**127, 1], [2.0**127, 1]),
]
if torch.torch_version.TorchVersion(triton.__version__) >= "3.8":  # 3.6 compiles it to count by the low bits.
    CASES.append((counts, torch.int32, [0, 31, 32, -1] * 256, [256, *[0] * 30, 256]))


def check(device):
    for operation, dtype, given, expected in CASES:
        x, y = torch.tensor(given, dtype=dtype, device=device), torch.zeros(len(expected), dtype=dtype, device=device)
        apply[(1,)](x, y, operation, len(x), len(y))
        assert y.tolist() == expected, (operation.__name__, dtype, y)


if __name__ == "__main__":
    interpreter.install(Launches(), compile_too=False)
    check("cpu")
