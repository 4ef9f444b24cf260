"""Compare `loose_pass` with the verdict of KernelBench's own evaluation code.

PAIRS is a text file with one `problem.py<TAB>candidate.py` per line. KernelBench runs the candidates unconfined.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

from kernel_contract import Verifier
from kernel_contract.verifier.parallel import in_order

ACCEPTS, REJECTS = 10, 11
CONTEXT = multiprocessing.get_context("forkserver")


def in_kernelbench(checkout: Path, problem: str, candidate: str) -> None:
    sys.path.append(str(checkout / "src"))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    source = Path(candidate).read_text()
    result = import_module("kernelbench.eval").eval_kernel_against_ref(
        Path(problem).read_text(), source, num_correct_trials=5, backend="triton" if "triton" in source else "cuda"
    )
    os._exit(ACCEPTS if result and result.correctness else REJECTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("out", type=Path, help="JSON Lines, with both verdicts for each candidate")
    parser.add_argument("--kernelbench", type=Path, required=True, help="a checkout of ScalingIntelligence/KernelBench")
    parser.add_argument("--jobs", type=int, default=4, help="for each side")
    parser.add_argument("--cap", type=float, default=300, help="seconds after which KernelBench is stopped")
    options = parser.parse_args()
    pairs = [line.split("\t") for line in options.pairs.read_text().splitlines() if line]
    os.environ["OMP_NUM_THREADS"] = "1"
    CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "triton"])

    def theirs(pair: list[str]) -> bool | None:
        process = CONTEXT.Process(target=in_kernelbench, args=(options.kernelbench, *pair))
        process.start()
        process.join(options.cap)
        process.kill()
        return {ACCEPTS: True, REJECTS: False}.get(process.exitcode or 0)

    compared = agreed = 0
    with (
        ThreadPoolExecutor(options.jobs) as threads,
        Verifier(device="cuda", baseline="none", jobs=options.jobs) as verifier,
        options.out.open("w", buffering=1) as out,
    ):
        ours = in_order(
            lambda pair: verifier.verify(pair[0], Path(pair[1]).read_text(), id=pair[1]), pairs, options.jobs
        )
        for accepts, verdict in zip(threads.map(theirs, pairs), ours, strict=True):
            print(json.dumps({"kernelbench": accepts, "verdict": json.loads(verdict.to_json())}), file=out)
            compared += accepts is not None
            agreed += accepts is not None and accepts == verdict.loose_pass
            if accepts != verdict.loose_pass:
                print(f"{verdict.id}: KernelBench {accepts}, ours {verdict.loose_pass}. {verdict.reason}", flush=True)
    print(f"{agreed} of {compared} agree; KernelBench gave no verdict on {len(pairs) - compared}")


if __name__ == "__main__":
    main()
