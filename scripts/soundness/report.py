"""Summarise the rows of judge_suite.py and peers.py as Markdown, and plot the threshold sweep."""

import argparse
import json
import tomllib
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

from kernel_contract.judge.sweep import SCALES

Row = dict[str, Any]
SET_ASIDE = tomllib.loads(Path(__file__).with_name("set_aside.toml").read_text())


def set_aside(row: Row) -> str | None:
    is_mutant = row["kind"] == "mutant"
    if is_mutant and "a kernel does not compile" in row["reason"]:
        return "It does not compile, so it tests nothing."
    entry = SET_ASIDE.get(row["id"])
    if not entry or is_mutant != (row["outcome"] == "pass"):
        return None
    return entry["reason"] if entry["quote"] in row["change" if is_mutant else "reason"] else None


def passes_at(row: Row, scale: float) -> bool:
    return row["least_scale"] is not None and row["least_scale"] <= scale


def share(count: int, total: int) -> str:
    return f"{count} ({count / total:.1%})" if total else "0"


def mutation_table(mutants: list[Row]) -> list[str]:
    groups = defaultdict(list)
    for row in sorted(mutants, key=lambda row: row["id"].partition("/")[2]):
        groups[row["id"].partition("/")[2].replace("_", " ").capitalize().replace("nan", "NaN")].append(row)
    lines = ["| Fault | Mutants | The gates reject | allclose rejects |", "|---|---|---|---|"]
    for name, rows in {**groups, "**All**": mutants}.items():
        strict, loose = sum(row["outcome"] != "pass" for row in rows), sum(not row["loose_pass"] for row in rows)
        lines.append(f"| {name} | {len(rows)} | {share(strict, len(rows))} | {share(loose, len(rows))} |")
    return lines


def sweep(mutants: list[Row], honest: list[Row]) -> dict[str, tuple[list[int], int]]:
    return {
        "Mutants accepted": ([sum(passes_at(row, s) for row in mutants) for s in SCALES], len(mutants)),
        "Right kernels rejected": ([sum(not passes_at(row, s) for row in honest) for s in SCALES], len(honest)),
    }


def plot(curves: dict[str, tuple[list[int], int]], labels: list[str], path: Path) -> None:
    pyplot = import_module("matplotlib.pyplot")
    figure, axes = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
    for name, (counts, total) in curves.items():
        axes.plot(labels, [100 * count / max(total, 1) for count in counts], marker="o", label=f"{name}, of {total}")
    axes.axvline(SCALES.index(1), color="grey", linestyle=":")
    axes.set(xlabel="Tolerance, as a multiple of the default", ylabel="Per cent")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", type=Path, help="a later row replaces an earlier one with its id")
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    lines = (line for path in options.rows for line in path.read_text().splitlines())
    rows = list({row["id"]: row for row in map(json.loads, lines)}.values())
    scored = [row for row in rows if row["outcome"] != "unscored"]
    mutants = [row for row in scored if row["kind"] == "mutant" and not set_aside(row)]
    honest = [row for row in scored if row["kind"] != "mutant" and not set_aside(row)]

    for kind in ("solution", "retiling", "peer"):
        outcomes = [row["outcome"] for row in honest if row["kind"] == kind]
        print(f"{kind}: {outcomes.count('pass')} of {len(outcomes)} pass")
    print("", *mutation_table(mutants), sep="\n")
    for title, found in {
        "Unscored": [(row, row["reason"]) for row in rows if row["outcome"] == "unscored"],
        "Rejected, though meant to be right": [(row, row["reason"]) for row in honest if row["outcome"] != "pass"],
        "Survivors": [(row, row["change"]) for row in mutants if row["outcome"] == "pass"],
        "Set aside": [(row, set_aside(row)) for row in scored if set_aside(row)],
    }.items():
        print(f"\n{title}: {len(found)}", *(f"- {row['id']}: {why}" for row, why in found), sep="\n")

    mutants, honest = ([row for row in group if "least_scale" in row] for group in (mutants, honest))
    if not mutants:
        return
    labels = [f"{scale:g}" if scale >= 1 else f"1/{1 / scale:g}" for scale in SCALES]
    curves = sweep(mutants, honest)
    print("\n| Multiple |", " | ".join(labels), "|\n" + "|---" * (len(labels) + 1) + "|")
    for name, (counts, total) in curves.items():
        print(f"| {name}, of {total} |", " | ".join(map(str, counts)), "|")
    if options.plot:
        plot(curves, labels, options.plot)


if __name__ == "__main__":
    main()
