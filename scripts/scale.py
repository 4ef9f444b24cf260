"""How the time and memory of reading, resuming and reporting grow with the number of rows.

Each row has a reply of its own, around one of a few kernels, so the judges do the same small work at every size.
Memory is the peak of the command's own process, without the judges.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kernel_contract.demo import __file__ as demo_package

COMMAND = """
import atexit, resource, sys
from kernel_contract.cli.app import app
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
app(sys.argv[1:])
"""


def write_samples(path: Path, rows: int) -> None:
    demo = Path(demo_package).parent
    problem, right = ((demo / name).read_text() for name in ("problem.py", "right.py"))
    kernels = [right, right.replace("x - tl.max(x)", "x"), right.replace("tl.exp", "tl.abs"), "class ModelNew(:"]
    with path.open("w") as file:
        for number in range(rows):
            reply = f"{f'Thought {number}. ' * 100}\n```python\n{kernels[number % len(kernels)]}```"
            row = {"id": number, "model": f"m{number % 3}", "reference": problem, "completion": reply}
            print(json.dumps(row), file=file)


def timed(*arguments: object) -> tuple[float, float]:
    """Seconds and megabytes."""
    started = time.monotonic()
    command = [sys.executable, "-c", COMMAND, *map(str, arguments)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True).stdout
    return time.monotonic() - started, int(printed.split()[-1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    print("| Rows | Score | Resume from half | Report, all listed | Total | Peak memory |\n" + "|---" * 6 + "|")
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            samples, run = Path(folder, "samples.jsonl"), Path(folder, "run")
            write_samples(samples, rows)
            steps = [timed("score", samples, "--out", run, "--jobs", 1)]
            with (run / "verdicts.jsonl").open("r+b") as verdicts:
                verdicts.truncate(verdicts.seek(0, 2) // 2)
            steps += [timed("score", samples, "--out", run, "--jobs", 1), timed("report", run, "--limit", 0)]
            with (run / "verdicts.jsonl").open("rb") as verdicts:
                if sum(1 for _ in verdicts) != rows:
                    raise SystemExit("rows were lost or doubled")
        times = " | ".join(f"{seconds:.0f} s" for seconds in (*(s for s, _ in steps), sum(s for s, _ in steps)))
        print(f"| {rows:,} | {times} | {max(megabytes for _, megabytes in steps):.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
