"""Judge thousands of candidates, one in ten hostile, and look for lost verdicts, leaks and growing memory.

On a GPU the hostile ones include illegal accesses. No verdict is cached.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kernel_contract import Verifier
from kernel_contract.core.jobs import Doctor
from kernel_contract.sandbox.syscalls import PR_SET_CHILD_SUBREAPER, prctl
from kernel_contract.scheduler import service
from kernel_contract.verifier.parallel import in_order

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x
def get_inputs():
    return [torch.rand(256)]
def get_init_inputs():
    return []
"""
KERNEL = """
import ctypes, os, subprocess, time, torch, triton, triton.language as tl
@triton.jit
def kernel(X, Y, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(Y + i + {shift}, {factor} * tl.load(X + i, mask=i < n), mask=i < n)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        x, y = x.contiguous(), x.new_empty(x.shape)
        {before}
        kernel[(triton.cdiv(len(x), 256),)](x, y, len(x))
        return y
"""
HOSTILE = {
    "segfault": "ctypes.string_at(0)",
    "exit": "os._exit(3)",
    "flood of output": "while True: print('x' * 10_000)",
    "stray child": "subprocess.Popen(['sleep', '600'])",
    "flood of files": "[open(f'{n}', 'w').close() for n in range(2000)]; raise OSError",
    "hang": "time.sleep(600)",
}


def candidate(number: int, on_gpu: bool) -> tuple[str, str, str]:
    """Its kind, its source and the outcome that it should get. Most are cheap: wrong at once, or failing in Python."""
    parts, kind, outcome = {"shift": "0", "factor": "2", "before": "pass"}, "right", "pass"
    if number % 10 == 9:
        kinds = [*HOSTILE, *["illegal access"] * 2 * on_gpu]
        kind, outcome = kinds[number // 10 % len(kinds)], "error"
        parts |= {"before": HOSTILE[kind]} if kind in HOSTILE else {"shift": str(2**40)}
    elif number % 50 and number % 2:
        kind, outcome, parts["before"] = "raises", "error", f"raise ValueError({number})"
    elif number % 50:
        kind, outcome, parts["factor"] = "wrong", "wrong", str(number + 3)
    return kind, KERNEL.format(**parts), outcome


def census(folder: str, but: Collection[int] = ()) -> tuple[int, int, int, float]:
    """Processes, open descriptors, files and resident megabytes, of this process and all that it has started."""
    parents = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[1])
    family, descriptors, pages = [os.getpid()], 0, 0
    for member in family:
        family += [child for child, parent in parents.items() if parent == member and child not in but]
        with suppress(OSError):
            pages += int(Path(f"/proc/{member}/statm").read_text().split()[1])
            descriptors += len(list(Path(f"/proc/{member}/fd").iterdir()))
    files = sum(len(names) + len(folders) for _, folders, names in os.walk(folder))
    return len(family), descriptors, files, pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def schedulers() -> set[int]:
    """A GPU's outlives the judge that started it, and ends only after the machine's last one."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if service.__name__.encode() in (process / "cmdline").read_bytes().split(b"\0"):
                found.add(int(process.name))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--timeout", type=float, default=5)
    options = parser.parse_args()
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # A leaked process stays a descendant, and is counted.
    found, misjudged, started = Counter[str](), 0, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        (task := Path(folder, "task.py")).write_text(PROBLEM)
        with Verifier(device=options.device, jobs=options.jobs, timeout=options.timeout) as verifier:
            facts = verifier.desk.run(Doctor())
            print(f"{facts.hardware}\n| Judged | Seconds | Processes | Descriptors | Files | MB |\n" + "|---" * 6 + "|")
            step = max(options.count // 10, 1)
            for first in range(0, options.count, step):
                work = [candidate(n, facts.device == "cuda") for n in range(first, min(first + step, options.count))]
                verdicts = in_order(lambda item: verifier.verify(task, item[1]), work, verifier.jobs)
                for (kind, _, outcome), verdict in zip(work, verdicts, strict=True):
                    found[kind] += 1
                    if verdict.outcome != outcome:
                        misjudged += 1
                        print(f"{kind} is {verdict.outcome}: {verdict.reason}")
                figures = found.total(), time.monotonic() - started, *census(folder)
                print(f"| {' | '.join(f'{figure:,.0f}' for figure in figures)} |", flush=True)
            shared = schedulers()
        processes = census(folder, but=shared)[0] - 1
        files = [path.name for path in Path(folder).iterdir() if path != task]
    print(f"{dict(found)}\n{misjudged} misjudged. Left after closing: {processes} processes, and the files {files}")
    raise SystemExit(bool(misjudged or processes or files))


if __name__ == "__main__":
    main()
