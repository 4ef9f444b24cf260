"""Work on bare addresses, on the GPU if there is one."""

import os
import subprocess
import sys

import pytest
import torch

from kernel_contract.core import stretches, stretches_kernel
from kernel_contract.core.stretches import BLOCK_BYTES, Stretch
from kernel_contract.judge.exchange import Exchange, Placed
from kernel_contract.runner.allocations import Allocations
from kernel_contract.runner.results import EarlierResults
from kernel_contract.sandbox.arena import Layout

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def by_kernel(first, second):
    found = torch.zeros((), dtype=torch.uint8)
    stretches_kernel._kernel[(-(-len(first) // BLOCK_BYTES),)](first, second, len(first), found, BLOCK_BYTES)
    return found


def by_address(first, second):
    return stretches.differ(DEVICE, [(Stretch.of(first), second.data_ptr())])


@pytest.mark.parametrize("start", [0, 1, 4])
@pytest.mark.parametrize("count", [1, 8, BLOCK_BYTES, 2 * BLOCK_BYTES + 3, 2 * BLOCK_BYTES + 4])
def test_any_one_byte_inside_shows_and_none_outside(start, count):
    first = torch.arange(count + 16, device=DEVICE).to(torch.uint8)
    inside, differ = slice(4 + start, 4 + start + count), by_kernel if INTERPRETED else by_address
    for at in (-1, 0, count // 2, count - 1, count):
        second = first.clone()
        second[inside.start + at] ^= 128
        assert bool(differ(first[inside], second[inside])) == (0 <= at < count)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel runs here")
def test_the_kernel_does_the_same_in_the_interpreter():
    chosen = f"{__file__}::{test_any_one_byte_inside_shows_and_none_outside.__name__}"
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", chosen]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernel_compiles_with_no_gpu(capability):
    assert stretches_kernel.binary(capability).cubin.startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_byte_past_32_bit_offsets_shows():
    first, second = torch.zeros(2, (1 << 32) + 8, dtype=torch.uint8, device=DEVICE)
    assert not by_address(first, second)
    second[-1] = 1
    assert by_address(first, second)


VIEWS = {
    "plain": lambda x: x,
    "with gaps": lambda x: x[1:, ::2],
    "conjugate": lambda x: torch.view_as_complex(x).conj(),
    "on the host": lambda x: x.cpu(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_arena_gets_a_tensors_values_and_strides(view):
    x, layout, exchange = view(torch.randn(5, 3, 2, device=DEVICE)), Layout(), Exchange(DEVICE)
    placed = Placed.plan(layout, [x], [])
    exchange.reserve(layout.end)
    exchange.write(placed)
    found = exchange.arena.tensor(placed.inputs[0])
    assert torch.equal(found.cpu(), x.cpu()) and found.stride() == x.stride()
    assert not exchange.guards_broken(placed)
    with pytest.raises(IndexError):
        exchange.arena.stretch(exchange.arena.size - 1, 2)
    exchange.close()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_only_a_change_to_an_earlier_result_itself_shows(view):
    earlier, y = EarlierResults(DEVICE), view(whole := torch.randn(5, 3, 2, device=DEVICE))
    earlier.add([y])
    whole[0] += y.storage_offset()
    assert not earlier.changed()
    y[-1] = 7
    assert earlier.changed()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("side", ["before", "after"])
def test_what_lies_beside_a_new_tensor_shows_in_any_reduction_and_notices_a_write(dtype, side):
    with Allocations(DEVICE) as allocations:
        made = torch.empty(5, dtype=dtype, device=DEVICE)
    beside = torch.empty(24 // dtype.itemsize, dtype=dtype, device=DEVICE)
    address = made.data_ptr() + (made.nbytes if side == "after" else -beside.nbytes)
    stretches.copy(DEVICE, beside.data_ptr(), Stretch(address, beside.nbytes))
    finite = beside[beside.isfinite()]
    assert (0 * beside).sum().isnan() and finite.max() > 1e38 and finite.min() < -1e38
    assert not allocations.guards_broken()
    stretches.fill(DEVICE, Stretch(address, 1), 0xFF)
    assert allocations.guards_broken()


def test_the_first_element_past_a_new_tensor_is_of_each_kind_at_some_size():
    first, found = torch.empty(1, device=DEVICE), set()
    for count in range(1, 13):
        with Allocations(DEVICE):
            made = torch.empty(count, device=DEVICE)
            stretches.copy(DEVICE, first.data_ptr(), Stretch(made.data_ptr() + made.nbytes, 4))
        found.add(f"{first.item():.0e}")
    assert found == {"3e+38", "-3e+38", "nan"}
