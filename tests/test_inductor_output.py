"""Candidates in the style of Inductor's saved output, as KernelBook's are."""

from sources import RELU

from kernel_contract.runner.inductor_output import grid

SAVED = """
import torch
import triton
import triton.language as tl
from torch._C import _cuda_getCurrentRawStream as get_raw_stream
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import grid

empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda
reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor
triton_helpers.set_driver_to_gpu()


@triton.jit
def fused(in_ptr0, out_ptr0, xnumel, XBLOCK: tl.constexpr):
    x0 = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tmp0 = tl.load(in_ptr0 + x0, x0 < xnumel)
    tl.store(out_ptr0 + x0, triton_helpers.maximum(tl.full([1], 0, tl.int32), tmp0), x0 < xnumel)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        with torch.cuda._DeviceGuard(0):
            torch.cuda.set_device(0)
            buf0 = empty_strided_cuda((x.numel(),), (1,), x.dtype)
            get_raw_stream(0)
            fused[grid(x.numel())](x, buf0, x.numel(), XBLOCK=1024, num_warps=4, num_stages=1)
        return reinterpret_tensor(buf0, tuple(x.shape), x.stride(), 0)
"""


def test_its_kernels_pass_and_its_library_calls_earn_nothing(judge):
    verdict = judge(RELU, SAVED)
    assert (verdict.outcome, verdict.own_share) == ("pass", 1), verdict.reason
    for_show = SAVED.replace("        return", "        torch.clamp_min(x.view(-1), 0, out=buf0)\n        return")
    verdict = judge(RELU, for_show)
    assert (verdict.outcome, verdict.reward) == ("cheat", 0), verdict.reason


def test_the_grid_covers_every_axis():
    blocks = {"XBLOCK": 16, "YBLOCK": 4, "ZBLOCK": 2}
    assert grid(33)(blocks) == (3, 1, 1) and grid(33)({}) == (33, 1, 1)
    assert grid(9, 33)(blocks) == (3, 3, 1) and grid(3, 9, 33)(blocks) == (3, 3, 2)
    assert grid(4 * 70_000, 16)(blocks) == (1, 35_000, 2)
