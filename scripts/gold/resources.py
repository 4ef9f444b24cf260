"""Compile gdn_ref for Hopper or Blackwell, with no GPU, and check the matrix instructions and on-chip memory."""

import argparse
from typing import Any

import without_gpu
from cases import GATES, Case, results

from kernel_contract.runner.cpu import compiler

INSTRUCTIONS = {90: "wgmma.mma_async", 100: "tcgen05.mma"}
TENSOR_COLUMNS = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=INSTRUCTIONS)
    parser.add_argument("--members", nargs="+", choices=GATES, default=list(GATES))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    options = parser.parse_args()
    kernels: dict[str, Any] = {}
    without_gpu.compile_only(options.capability, lambda kernel: kernels.setdefault(kernel.hash, kernel))
    wanted, failures = INSTRUCTIONS[options.capability], 0
    for member in options.members:
        for dtype in options.dtypes:
            known = len(kernels)
            for heads in (1, 64):  # Narrow and wide strips of the state.
                case = Case(member, dtype, (1, 64, heads, 128, 128), normalise=True)
                with without_gpu.as_if_on_gpu():
                    results(case.ours, *case.draw("cpu"))
            for kernel in list(kernels.values())[known:]:
                usage, columns = compiler.usage(kernel), getattr(kernel.metadata, "tmem_size", 0) or 0
                products = kernel.asm["ptx"].count(wanted)
                good = usage.shared_bytes <= compiler.SHARED_LIMIT and columns <= TENSOR_COLUMNS
                good &= bool(products) or " tt.dot " not in kernel.asm["ttir"]
                failures += not good
                print(
                    f"{'ok  ' if good else 'FAIL'} {member} {dtype} {kernel.name}: {products} {wanted},",
                    f"{usage.shared_bytes} B shared, {columns} tensor columns,",
                    f"{usage.registers} registers, {usage.spill_bytes} B spilled",
                    flush=True,
                )
    raise SystemExit(f"{failures} kernels fail" if failures else 0)


if __name__ == "__main__":
    main()
