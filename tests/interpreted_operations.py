"""Operations that some release of Triton's interpreter gets wrong, with the values that a compiled kernel gives.

As a script, this patches Triton and runs them on the CPU.
"""

import contextvars

import pytest
import torch
import triton
import triton.language as tl
from triton.language import static_range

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


@triton.jit
def wide_counter(x):
    for k in range(tl.max(x)):
        x += k * 1_000_000_000
    return x


@triton.jit
def steps_down(x):
    """Only the first step is a constant."""
    top, step = tl.max(x), -1
    for k in tl.range(top, 0, -1, 2):
        x += k
    for _ in range(top, 0, step):
        x += 100
    return x


@triton.jit
def imported_loop(x):
    for k in static_range(3):
        x += k
    return x


@triton.jit
def numbers_become_tensors(x):
    """A tensor's quotient rounds towards zero, and a constant's rounds down."""
    unpacked, two = -7, 2
    annotated: tl.int32 = -70
    constant: tl.constexpr = -7000
    chosen = (-700 if tl.max(x) > 0 else 700) // 3
    return x * 0 + unpacked // two + annotated // 3 + chosen + constant.value // 3


@triton.jit
def shape_after_a_list(x):
    return tl.reshape(tl.reshape(x, [1] + x.shape), x.shape)  # noqa: RUF005


@triton.jit
def to_int32(x):
    return x.to(tl.int32)


@triton.jit
def to_uint32(x):
    return x.to(tl.uint32)


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def _test(a, b):
    """A common name, which must clash with none of ours."""
    return larger(a, b)


@triton.jit
def running_maximum(x):
    return tl.associative_scan(x, 0, _test)


CASES = [
    (wide_counter, torch.int64, [0, 5], [10**10, 10**10 + 5]),
    (steps_down, torch.int32, [0, 3], [6, 9]),
    (imported_loop, torch.int32, [0, 1], [3, 4]),
    (numbers_become_tensors, torch.int32, [1], [-3 - 23 - 233 - 2334]),
    (shape_after_a_list, torch.int32, [0, 1], [0, 1]),
    (to_int32, torch.float64, [3e9, -3e9, torch.inf, -1.5], [2**31 - 1, -(2**31), 2**31 - 1, -1]),
    (to_uint32, torch.float64, [3e9, 5e9, -300, 1.5], [3e9, 2**32 - 1, 0, 1]),
    (running_maximum, torch.float32, [-3, 1, 0, 2], [-3, 1, 1, 2]),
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


@triton.jit
def of_arguments(Y, one, wide: tl.int64):
    tl.store(Y, (one - 2) % 4)
    tl.store(Y + 1, wide << 32)


@triton.jit
def add_and_exchange(SUMS, FOUND, SWAPPED):
    i = tl.arange(0, 8)
    tl.store(FOUND + i, tl.atomic_add(SUMS + i % 2, 1.0, mask=i < 7), mask=i < 7)
    tl.store(SWAPPED + 8 + i, tl.atomic_xchg(SWAPPED + i, i / 2))


@triton.jit
def add_through_a_descriptor(Y):
    tl.make_tensor_descriptor(Y, [1, 4], [4, 1], [1, 8]).atomic_add([0, 0], tl.full((1, 8), 2.0, tl.float32))


def check_launches(device):
    y = torch.zeros(2, dtype=torch.int64, device=device)
    of_arguments[(1,)](y, 1, 3)
    assert y.tolist() == [3, 3 << 32]
    sums, found = torch.tensor([0, 256], dtype=torch.bfloat16, device=device), torch.zeros(7, device=device)
    add_and_exchange[(1,)](sums, found, swapped := torch.full((16,), 0.25, device=device))
    assert sums.tolist() == [4, 256] and sorted(found.tolist()) == [0, 1, 2, 3, 256, 256, 256]
    assert swapped.tolist() == [n / 2 for n in range(8)] + [0.25] * 8
    y = torch.ones(8, device=device)
    with pytest.raises(RuntimeError, match="no allocator"):
        add_through_a_descriptor[(1,)](y)
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
    add_through_a_descriptor[(1,)](y)
    assert y.tolist() == [3] * 4 + [1] * 4


def check(device):
    contextvars.Context().run(check_launches, device)  # It starts with no allocator, and leaves none.
    for operation, dtype, given, expected in CASES:
        x, y = torch.tensor(given, dtype=dtype, device=device), torch.zeros(len(expected), dtype=dtype, device=device)
        apply[(1,)](x, y, operation, len(x), len(y))
        assert y.tolist() == expected, (operation.__name__, dtype, y)


if __name__ == "__main__":
    interpreter.install(Launches())
    check("cpu")
