"""The time to build a large leaderboard, the size of its first page, and the time that Chromium takes to open it.

The runs are made up: each sample is a built-in solution with a verdict drawn at random.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage

from kernel_contract.core.verdict import GATE_TITLES, GateResult
from kernel_contract.generator.families import FAMILIES
from kernel_contract.runs.records import Entry
from kernel_contract.tasks.catalog import SOLUTIONS


def write_run(folder: Path, model: int, tasks: int, samples: int) -> None:
    chance, families = random.Random(model), list(FAMILIES)
    replies = [f"Here it is.\n```python\n{path.read_text()}```" for path in sorted(SOLUTIONS.glob("[!_]*.py"))]
    passed = dict.fromkeys(GATE_TITLES, GateResult(status="pass"))
    folder.mkdir()
    with (folder / "verdicts.jsonl").open("w") as file:
        for number in range(tasks * samples):
            task = number // samples
            right = chance.random() < random.Random(task).random() * (0.4 + model / 35)
            fault = {chance.choice(list(GATE_TITLES)): GateResult(status="fail", reason="it is wrong. " * 10)}
            entry = Entry(
                id=str(number),
                model=f"model-{model}",
                task=f"level{task % 3 + 1}/{task}_problem_with_a_long_name.py",
                task_digest=str(task),
                family=families[task % len(families)],
                split="train" if task % 10 else "test",
                outcome="pass" if right else "violation",
                loose_pass=right or chance.random() < 0.5,
                speedup=chance.lognormvariate(0, 0.7) if right else None,
                speed_of_light=chance.uniform(0.02, 1) if right else None,
                gates=passed if right else passed | fault,
                completion=chance.choice(replies),
                seed=0,
                profile="contract",
            )
            print(entry.to_json(), file=file)


def seconds_to_open(page: Path) -> float:
    """Until it has been drawn."""
    webdriver = import_module("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("google-chrome")
    for flag in ["headless", "disable-background-networking"] + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        started = time.monotonic()
        browser.get(page.resolve().as_uri())
        browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=250)
    parser.add_argument("--samples", type=int, nargs="+", default=[2, 20], help="of each of 20 models on each task")
    options = parser.parse_args()
    print("| Samples | Build | Peak memory | All files | First page | It opens in |\n" + "|---" * 6 + "|")
    for samples in options.samples:
        with tempfile.TemporaryDirectory() as folder:
            runs, out = [Path(folder, f"run{model}") for model in range(20)], Path(folder, "board")
            for model, run in enumerate(runs):
                write_run(run, model, options.tasks, samples)
            started, command = time.monotonic(), [sys.executable, "-m", "kernel_contract", "leaderboard"]
            subprocess.run([*command, *runs, "--out", out], check=True, stdout=subprocess.DEVNULL)
            seconds, peak = time.monotonic() - started, getrusage(RUSAGE_CHILDREN).ru_maxrss / 1024
            whole, page = sum(path.stat().st_size for path in out.rglob("*")), out / "leaderboard.html"
            print(
                f"| {20 * options.tasks * samples:,} | {seconds:.0f} s | {peak:.0f} MB | {whole / 1e6:.0f} MB "
                f"| {page.stat().st_size / 1e6:.1f} MB | {seconds_to_open(page):.1f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
