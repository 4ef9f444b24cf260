"""Plot the mix of a generated folder: its tasks by family and level, and the share that has each feature."""

import argparse
import re
from collections import Counter
from importlib import import_module
from pathlib import Path

from kernel_contract import list_tasks

FEATURES = {
    "16-bit inputs": r"dtype=torch\.b?float16",
    "Parameters": r"nn\.Parameter",
    "Constructor settings": r"self\.(\w+) = \1\n",
    "Masks or indices": r"randint|\) [<>] 0\.",
    "A backward": '"backward"',
    "Several results": r"return [\w.()]+, ",
    "A library may help": r'"allowed_ops": \["',
    "Test split": '"split": "test"',
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("plot", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    tasks = list_tasks(options.folder)
    counts, sources = Counter((task.family, task.level) for task in tasks), [Path(t.id).read_text() for t in tasks]
    figure, (left, right) = import_module("matplotlib.pyplot").subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    families = sorted({task.family or "" for task in tasks}, reverse=True)
    for level, colour in enumerate(("#c6dbef", "#6baed6", "#2171b5", "#08306b"), 1):
        before = [sum(counts[family, lower] for lower in range(1, level)) for family in families]
        left.barh(families, [counts[family, level] for family in families], left=before, color=colour, label=level)
    left.set(xlabel=f"Tasks, of {len(tasks):,}")
    left.legend(title="Level", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    shares = {
        name: sum(bool(re.search(mark, each)) for each in sources) / len(tasks) for name, mark in FEATURES.items()
    }
    names = sorted(shares, key=shares.__getitem__)
    right.bar_label(right.barh(names, [100 * shares[name] for name in names], color="#2171b5"), fmt="%.0f", padding=2)
    right.set(xlabel="Share of tasks, %", xlim=(0, 100))
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
