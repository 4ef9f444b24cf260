"""A curriculum under a trainer: rows for the tasks that it draws, and figures for the trainer's log."""

import random
import warnings
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from kernel_contract.core.errors import BadOption
from kernel_contract.env.curriculum import Curriculum
from kernel_contract.env.prompting import Prompting
from kernel_contract.tasks.catalog import TaskInfo
from kernel_contract.trainers import dataset
from kernel_contract.verifier.parallel import in_order
from kernel_contract.verifier.public import Verifier

_TRIES = 32


def refuse_gold_family(curriculum: Curriculum) -> None:
    if held_out := dataset.first_held_out(curriculum.tasks):
        raise BadOption(f"{held_out.id} is of the held-out gold family, which is never trained on")


def drawn_rows(
    curriculum: Curriculum, verifier: Verifier, prompting: Prompting | None, count: int, seed: str
) -> list[dict[str, Any]]:
    """A prompt takes a judge's time, so it is made only now. A task that has none is unscored, and is replaced."""

    def row_or_fault(task: TaskInfo) -> dict[str, Any] | str:
        try:
            return dataset.rows(verifier, "trl", [task], prompting)[0]
        except BadOption:
            raise
        except ValueError as fault:
            return str(fault)

    generator, rows = random.Random(seed), list[dict[str, Any]]()
    for _ in range(_TRIES):
        tasks = [curriculum.draw(generator.getrandbits(53)) for _ in range(count - len(rows))]
        for task, made in zip(tasks, in_order(row_or_fault, tasks, verifier.jobs), strict=True):
            if isinstance(made, str):
                warnings.warn(fault := made, stacklevel=2)
                curriculum.record(task.id, [None] * 16)  # Enough to make it flat at once.
            else:
                rows.append(made)
        if len(rows) == count:
            return rows
    raise BadOption(f"{_TRIES} draws in a row gave a task that cannot be judged. The last: {fault}")


def learn(curriculum: Curriculum, groups: Sequence[tuple[dict[str, Any], Sequence[float | None]]]) -> dict[str, float]:
    """Record each group, given as its row and its rewards. Gives the same figures for every batch."""
    mixed = [curriculum.record(row["task"], rewards) for row, rewards in groups]
    draws = Counter(row.get("family") or None for row, _ in groups)
    shares = {f"curriculum/draws/{family or 'none'}": draws[family] / len(groups) for family in curriculum.families}
    return {"curriculum/mixed_groups": fmean(mixed), **shares}
