"""Time one training step's rewards, for this version and for another checkout, one after the other.

Each task gets a group of rollouts: its solution three times in eight, and otherwise a mutant. The judges have started,
and have seen none of the tasks.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

from checkouts import environments
from mutants import Variant, mutants

from kernel_contract import list_tasks
from kernel_contract.tasks.catalog import SOLUTIONS

JUDGE = """
import json, sys, time
from kernel_contract import Verifier
device, jobs, warm_up, step = json.load(sys.stdin)
with Verifier(device=device, baseline="eager", jobs=jobs) as verifier:
    task, reply = warm_up
    for ending in ("", "1 / 0"):  # A judge checks itself once, before the first failure that it charges.
        verifier.verify_batch([task] * jobs, [f"{reply}{ending}  # {n}" for n in range(jobs)])
    started = time.monotonic()
    verdicts = verifier.verify_batch(*zip(*step), seed=1)
    print(json.dumps([time.monotonic() - started, [v.outcome for v in verdicts], verdicts[0].hardware]))
"""
WARM_UP, RIGHT_SHARE = "dequantise_int8", 3 / 8


def rollouts(task: str, count: int, chance: random.Random) -> list[Variant]:
    solution = Variant(task, "solution", "", (SOLUTIONS / f"{task}.py").read_text())
    faulty = list(mutants(task, solution.source, chance.randrange(1000)))
    wrong = chance.sample(faulty, min(len(faulty), count - round(count * RIGHT_SHARE)))
    return [solution] * (count - len(wrong)) + wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout of the version to compare with")
    parser.add_argument("--tasks", type=int, default=16)
    parser.add_argument("--rollouts", type=int, default=8)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    both = environments(parser, options.other)

    chance = random.Random(options.seed)
    tasks = chance.sample([task.id for task in list_tasks(split="train")], options.tasks)
    variants = [variant for task in tasks for variant in rollouts(task, options.rollouts, chance)]
    # A statement, since no verdict may be served from the cache.
    step = [(variant.task, f"{variant.source}\nROLLOUT = {n}\n") for n, variant in enumerate(variants)]
    work = json.dumps([options.device, options.jobs, [WARM_UP, (SOLUTIONS / f"{WARM_UP}.py").read_text()], step])
    print("| Version | Until the last verdict, s | An hour | Outcomes | Hardware |\n|---|---|---|---|---|")
    command = [sys.executable, "-c", JUDGE]
    for name, environment in zip(("The other", "This"), both, strict=True):
        seconds, outcomes, hardware = json.loads(subprocess.check_output(command, env=environment, input=work.encode()))
        counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).most_common())
        print(f"| {name} | {seconds:.0f} | {3600 * len(step) / seconds:,.0f} | {counts} | {hardware} |", flush=True)
    for variant, outcome in zip(variants, outcomes, strict=True):
        if (outcome == "pass") == bool(variant.change):
            print(f"{variant.id}: {outcome} {variant.change}")


if __name__ == "__main__":
    main()
