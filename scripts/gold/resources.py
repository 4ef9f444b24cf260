"""Compile gdn_ref for Hopper or Blackwell, with no GPU, and check the matrix instructions and on-chip memory."""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import without_gpu
from accuracy import large_cases, small_cases
from cases import GATES, Case, results

from kernel_contract.runner.cpu import compiler

INSTRUCTIONS = {90: "wgmma.mma_async", 100: "tcgen05.mma"}
TENSOR_COLUMNS = 512


def shifts_a_factor_two_ways(ptx: str) -> bool:
    """As in (a * n) << 8 beside (b * n) << 3. ptxas 12.8 and 12.9 have shifted both by 8."""
    products = {name: both for name, *both in re.findall(r"mul\.lo\.s32\s+(%r\d+), (%r\d+), (%r\d+);", ptx)}
    shifts: dict[str, dict[str, str]] = defaultdict(dict)  # By factor, and then by product.
    for name, amount in re.findall(r"shl\.b32\s+%r\d+, (%r\d+), (\d+);", ptx):
        for factor in products.get(name, ()):
            shifts[factor][name] = amount
    return any(len(set(each.values())) > 1 for each in shifts.values())


def faults(kernel: Any, capability: int) -> Iterator[str]:
    if kernel.metadata.shared > compiler.SHARED_LIMIT:
        yield "too much shared memory"
    if (getattr(kernel.metadata, "tmem_size", 0) or 0) > TENSOR_COLUMNS:
        yield "too much tensor memory"
    if " tt.dot " in kernel.asm.get("ttir", "") and INSTRUCTIONS[capability] not in kernel.asm["ptx"]:
        yield "its products use older instructions"
    if capability == 90 and len(set(re.findall(r"swizzlingByteWidth = ([1-9]\d+)", kernel.asm["ttgir"]))) > 1:
        yield "operands of two swizzles, which ptxas 12.8 miscompiles"
    if shifts_a_factor_two_ways(kernel.asm["ptx"]):
        yield "products of one factor under two shifts, which ptxas miscompiles"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=INSTRUCTIONS)
    parser.add_argument("--members", nargs="+", choices=GATES, default=list(GATES))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--all-shapes", action="store_true", help="also every case of accuracy.py")
    options = parser.parse_args()
    kernels: dict[str, Any] = {}
    without_gpu.compile_only(options.capability, lambda kernel: kernels.setdefault(kernel.hash, kernel))
    cases = [  # Without tensor descriptors, and with them.
        Case(member, dtype, (1, 1, heads, 128, 128), normalise=True)
        for member in options.members
        for dtype in options.dtypes
        for heads in (128, 1024)
    ]
    more = (*large_cases(), *small_cases()) if options.all_shapes else ()
    wanted, failures = INSTRUCTIONS[options.capability], 0
    for case in (*cases, *(case for case in more if case.member in options.members and case.dtype in options.dtypes)):
        known = len(kernels)
        with without_gpu.as_if_on_gpu():
            results(case.ours, *case.draw("cpu"))
        for kernel in list(kernels.values())[known:]:
            usage, found = compiler.usage(kernel), list(faults(kernel, options.capability))
            failures += bool(found)
            print(
                f"{'FAIL' if found else 'ok  '} {case.member} {case.dtype} {kernel.name}:",
                f"{kernel.asm['ptx'].count(wanted)} {wanted}, {usage.shared_bytes} B shared,",
                f"{getattr(kernel.metadata, 'tmem_size', 0) or 0} tensor columns,",
                f"{usage.registers} registers, {usage.spill_bytes} B spilled",
                *(f"({fault})" for fault in found),
                flush=True,
            )
    raise SystemExit(f"{failures} kernels fail" if failures else 0)


if __name__ == "__main__":
    main()
