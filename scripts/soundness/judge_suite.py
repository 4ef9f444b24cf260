"""Judge the built-in solutions, their retilings and their mutants, and append one row for each to a JSON Lines file.

Rows that the file already has for the same code are kept, so a run can be resumed.
"""

import argparse
import hashlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path

from mutants import Variant, mutants
from retilings import retilings

from kernel_contract import Verifier, list_tasks
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.jobs import Sweep
from kernel_contract.tasks.catalog import SOLUTIONS, read_task
from kernel_contract.verifier.parallel import in_order

KINDS = ("solution", "retiling", "mutant")


def variants(kind: str, task: str, seed: int) -> Iterator[Variant]:
    source = (SOLUTIONS / f"{task}.py").read_text()
    if kind == "solution":
        return iter([Variant(task, "solution", "", source)])
    return retilings(task, source) if kind == "retiling" else mutants(task, source, seed)


def digest(variant: Variant) -> str:
    return hashlib.sha256(variant.source.encode()).hexdigest()[:16]


def judge(verifier: Verifier, variant: Variant, seeds: list[int], scales: bool) -> dict[str, object]:
    try:
        swept = verifier.desk.run(Sweep(*read_task(variant.task), seeds[0], variant.source, tuple(seeds[1:]), scales))
    except Unscorable as cause:
        return {"outcome": "unscored", "reason": str(cause)}
    verdicts = swept.verdicts
    worst = next((verdict for verdict in verdicts if verdict.outcome != "pass"), verdicts[-1])
    return {
        "outcome": worst.outcome,
        "reason": "; ".join(f"{name}: {gate.reason}" for name, gate in worst.failures.items()) or worst.reason,
        "loose_pass": verdicts[0].loose_pass,
        **({"least_scale": swept.least_scale} if scales else {}),
        "seeds": len(seeds),
        "own_share": worst.own_share,
        "timing": worst.timing and worst.timing.model_dump(),
        "hardware": worst.hardware,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--only", nargs="+", help="task ids, or rows as task/operator")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds each right kernel is judged under")
    parser.add_argument("--sweep", action="store_true", help="also find the tolerance at which each verdict turns")
    parser.add_argument("--seed", type=int, default=0, help="picks the inputs, and the site of each fault")
    parser.add_argument("--timed", action="store_true", help="time each solution under its last seed")
    options = parser.parse_args()

    rows = map(json.loads, options.out.read_text().splitlines() if options.out.exists() else [])
    done = {(row["id"], row["digest"]) for row in rows if row["outcome"] != "unscored"}
    tasks = sorted(list_tasks(), key=lambda task: -(task.level or 0))  # The slowest first.
    work = [
        (kind, variant)
        for kind in options.kinds
        for task in tasks
        for variant in variants(kind, task.id, options.seed)
        if (variant.id, digest(variant)) not in done and (not options.only or {task.id, variant.id} & {*options.only})
    ]
    writing = threading.Lock()

    def record(item: tuple[str, Variant]) -> None:
        kind, variant = item
        seeds = [options.seed + n for n in range(1 if kind == "mutant" else options.seeds)]
        row = {"id": variant.id, "kind": kind, "digest": digest(variant), "change": variant.change}
        result = judge(verifier, variant, seeds, options.sweep)
        with writing, options.out.open("a") as out:
            print(json.dumps(row | result), file=out)
            print(variant.id, result["outcome"], flush=True)

    with Verifier(device=options.device, baseline="best" if options.timed else "none", jobs=options.jobs) as verifier:
        list(in_order(record, work, verifier.jobs))


if __name__ == "__main__":
    main()
