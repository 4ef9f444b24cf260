"""How long do small candidates wait beside a kernel that hangs and a large problem, and do their speedups move?"""

import argparse
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from kernel_contract import Verdict, Verifier
from kernel_contract.demo import __file__ as demo_package

DEMO = Path(demo_package).parent
PROBLEM, RIGHT = ((DEMO / name).read_text() for name in ("problem.py", "right.py"))
SPIN = "    while tl.load(x_ptr, volatile=True) >= 0:\n        tl.store(y_ptr, 0.0)\n    column ="
HANG = RIGHT.replace("    column =", SPIN)
BROKEN = RIGHT.replace("tl.exp(", "tl.no_such(")
WIDE = RIGHT.replace("tl.program_id(0)", "tl.program_id(0).to(tl.int64)")
COLUMNS, JUDGES = 4096, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=6.4, help="of the large problem's input")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=120)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    numbers, over = count(), threading.Event()

    def judge(task: Path, source: str) -> tuple[Verdict, float]:
        started = time.monotonic()
        verdict = verifier.verify(task, f"{source}\nNUMBER = {next(numbers)}\n", seed=0)
        return verdict, time.monotonic() - started

    def show(label: str, verdict: Verdict, seconds: float) -> None:
        speedup = f"{verdict.speedup:.3f}" if verdict.speedup else "-"
        print(f"| {label} | {verdict.outcome} | {seconds:.1f} | {speedup} |", flush=True)

    def small_ones(where: str) -> None:
        for _ in range(options.repeats):
            show(f"Does not compile, {where}", *judge(small, BROKEN))
            show(f"Small and right, {where}", *judge(small, RIGHT))

    def again_and_again(label: str, task: Path, source: str) -> None:
        while not over.is_set():
            show(label, *judge(task, source))

    verifier = Verifier(device=options.device, baseline="eager", jobs=JUDGES, timeout=options.timeout)
    with tempfile.TemporaryDirectory() as folder, verifier, ThreadPoolExecutor(JUDGES) as threads:
        small, large = DEMO / "problem.py", Path(folder, "large.py")
        rows = max(int(options.gigabytes * 1e9 / 4 / COLUMNS), 1)
        large.write_text(PROBLEM.replace("rows = 32", f"rows = {rows}").replace("cols = 1000", f"cols = {COLUMNS}"))
        print(*{verdict.hardware for verdict, _ in threads.map(judge, [small] * JUDGES, [RIGHT] * JUDGES)})
        print("| Candidate | Outcome | Seconds | Speedup |\n|---|---|---|---|")
        small_ones("alone")
        load = [threads.submit(again_and_again, *each) for each in (("Hangs", small, HANG), ("Large", large, WIDE))]
        try:
            small_ones("beside them")
        finally:
            over.set()
        for each in load:
            each.result()


if __name__ == "__main__":
    main()
