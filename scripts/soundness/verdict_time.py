"""Time passing verdicts on built-in tasks with one judge, for this version and for another checkout, in turns.

Each version judges its own solution, with a cold compile cache and a task that it has not seen.
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from checkouts import environments

JUDGE = """
import json, sys, time
from kernel_contract import Verifier
from kernel_contract.tasks.catalog import SOLUTIONS
with Verifier(device=sys.argv[1], baseline="eager") as verifier:
    for task in map(str.strip, sys.stdin):
        started = time.monotonic()
        verdict = verifier.verify(task, (SOLUTIONS / f"{task}.py").read_text(), seed=1)
        print(json.dumps([time.monotonic() - started, verdict.outcome, verdict.hardware]), flush=True)
"""
WARM_UP = "dequantise_int8"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout of the version to compare with")
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    both = environments(parser, options.other)

    with ExitStack() as stack:
        judges = []
        for environment in both:
            command = [sys.executable, "-c", JUDGE, options.device]
            pipes = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            judges.append(stack.enter_context(pipes))

        def seconds(judge: subprocess.Popen[str], task: str) -> float:
            assert judge.stdin and judge.stdout
            print(task, file=judge.stdin, flush=True)
            elapsed, outcome, hardware = json.loads(judge.stdout.readline())
            if outcome != "pass":
                raise SystemExit(f"{task} gets {outcome} on {hardware}")
            return float(elapsed)

        for judge in judges:
            seconds(judge, WARM_UP)
        print("| Task | The other, s | This, s | Ratio |\n|---|---|---|---|")
        other_total = total = 0.0
        for task in options.tasks:
            other, this = (seconds(judge, task) for judge in judges)
            other_total, total = other_total + other, total + this
            print(f"| {task} | {other:.1f} | {this:.1f} | {this / other:.2f} |", flush=True)
        print(f"| All | {other_total:.1f} | {total:.1f} | {total / other_total:.2f} |")


if __name__ == "__main__":
    main()
