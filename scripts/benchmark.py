"""Send real candidates through a warm environment and time each step, beside KernelBench if its checkout is given.

PAIRS is a text file with one `problem.py<TAB>candidate.py` per line. Every compile cache starts cold, on both sides.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from kernel_contract import KernelContractEnv, Verifier
from kernel_contract.core.jobs import TimeReference
from kernel_contract.demo import __file__ as demo_package
from kernel_contract.tasks.catalog import read_task

PEER = """
import sys, time
from pathlib import Path
from kernelbench.eval import eval_kernel_against_ref
problem, candidate = (Path(name).read_text() for name in sys.argv[1:3])
print(time.monotonic(), file=open(sys.argv[3], "w"), flush=True)
result = eval_kernel_against_ref(
    problem, candidate, num_correct_trials=5, num_perf_trials=100, measure_performance=True,
    backend="triton" if "triton" in candidate else "cuda",
)
sys.exit(0 if result and result.correctness else 3)
"""


def time_kernelbench(checkout: Path, problem: str, candidate: str, cap: float) -> dict[str, Any]:
    """One fresh process per candidate, as KernelBench runs them. A run stopped at `cap` counts as `cap`."""
    with tempfile.TemporaryDirectory() as cache:
        imported = Path(cache, "imported")
        path = os.pathsep.join(filter(None, [str(checkout / "src"), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "TRITON_CACHE_DIR": cache, "TORCH_EXTENSIONS_DIR": cache}
        started = time.monotonic()
        with subprocess.Popen(
            [sys.executable, "-c", PEER, problem, candidate, imported],
            env=environment,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            try:
                status = process.wait(cap)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                status = None
            ended = time.monotonic()
        if not imported.exists() or status not in (0, 3, None):
            raise SystemExit(f"KernelBench failed on {candidate} with status {status}")
        return {
            "peer_seconds": ended - started,
            "peer_seconds_after_imports": ended - float(imported.read_text()),
            "peer_accepts": {0: True, 3: False}.get(-1 if status is None else status),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--kernelbench", type=Path, help="a checkout of ScalingIntelligence/KernelBench")
    parser.add_argument("--cap", type=float, default=600, help="seconds after which a KernelBench run is stopped")
    parser.add_argument("--calibrate", nargs="*", default=[], help="problems whose reference is timed against itself")
    parser.add_argument("--out", type=Path, help="write every verdict here, as JSON Lines")
    options = parser.parse_args()
    pairs = [line.split("\t") for line in options.pairs.read_text().splitlines() if line]
    demo = Path(demo_package).parent

    rows: list[dict[str, Any]] = []
    with (
        Verifier(device="cuda", baseline="eager") as verifier,
        (options.out or Path(os.devnull)).open("w", buffering=1) as out,
    ):
        env = KernelContractEnv([demo / "problem.py"], verifier=verifier)
        for _ in range(2):
            warm_up = verifier.verify(demo / "problem.py", (demo / "right.py").read_text())
        print(warm_up.hardware, warm_up.versions, warm_up.reason, flush=True)
        for problem, candidate in pairs:
            started = time.monotonic()
            env.reset(options={"task": problem})
            verdict = env.step(Path(candidate).read_text())[4]["verdict"]
            rows.append({"seconds": time.monotonic() - started, "outcome": verdict.outcome})
            print(verdict.model_copy(update={"id": candidate}).to_json(), file=out)
            print(
                f"{rows[-1]['seconds']:5.1f} s {Path(candidate).stem} {verdict.outcome} {verdict.reason[:60]!r}",
                flush=True,
            )
        for problem in options.calibrate:
            timing = verifier.desk.run(TimeReference(*read_task(problem), verifier.desk.private_seed()))
            print(
                f"{Path(problem).stem} against itself: {timing.speedup:.3f} at {timing.baseline_ms:.3f} ms", flush=True
            )

    if options.kernelbench:
        for row, (problem, candidate) in zip(rows, pairs, strict=True):
            row.update(time_kernelbench(options.kernelbench, problem, candidate, options.cap))
            print(Path(candidate).stem, json.dumps(row, default=str), flush=True)
            row["ratio"] = row["seconds"] / row["peer_seconds"]
            row["ratio_after_imports"] = row["seconds"] / row["peer_seconds_after_imports"]
    print(dict(Counter(row["outcome"] for row in rows)))
    for column in ("seconds", "peer_seconds", "peer_seconds_after_imports", "ratio", "ratio_after_imports"):
        if rows and column in rows[0]:
            print(f"median {column}: {statistics.median(row[column] for row in rows):.2f}")


if __name__ == "__main__":
    main()
