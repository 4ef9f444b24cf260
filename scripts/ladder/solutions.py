"""Judge the built-in solutions on a GPU, and print each against the best baseline and against the floor."""

import argparse

from kernel_contract import Verifier, list_tasks
from kernel_contract.tasks.catalog import SOLUTIONS
from kernel_contract.verifier.parallel import in_order


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="built-in ids; all by default")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()

    def row(task: str) -> str:
        verdict = verifier.verify(task, (SOLUTIONS / f"{task}.py").read_text(), seed=0)
        if not (timing := verdict.timing):
            return f"| {task} | {verdict.outcome}: {verdict.reason} |"
        speeds = (
            f"{x:.2f}" if x else "-" for x in (verdict.speedup, verdict.speedup_over_eager, verdict.speed_of_light)
        )
        cells = (task, timing.baseline, f"{timing.candidate_ms:.3f}", *speeds)
        return f"| {' | '.join(cells)} | {verdict.own_share:.3f} | {verdict.reward:.2f} |"

    with Verifier(device="cuda", jobs=options.jobs) as verifier:
        print("| Task | Best baseline | ms | Over it | Over eager | Of the speed of light | Own share | Reward |")
        print("|---" * 8 + "|")
        for line in in_order(row, [task.id for task in list_tasks(options.tasks or None)], verifier.jobs):
            print(line, flush=True)


if __name__ == "__main__":
    main()
