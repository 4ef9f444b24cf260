"""Tasks as a prompt dataset. Each row holds its task's source, so it works on any machine."""

from collections.abc import Iterable
from typing import Any, Literal

from kernel_contract.core.errors import Unscorable
from kernel_contract.env.prompting import Prompting
from kernel_contract.tasks.catalog import Sources, TaskInfo, list_tasks, read_task
from kernel_contract.verifier.parallel import in_order
from kernel_contract.verifier.public import Verifier

Trainer = Literal["trl", "verl", "verifiers"]


def training_rows(
    verifier: Verifier,
    trainer: Trainer,
    sources: Sources = None,
    *,
    split: str | Iterable[str] = "train",
    level: Iterable[int] | None = None,
    family: Iterable[str] | None = None,
    prompting: Prompting | None = None,
) -> list[dict[str, Any]]:
    """Raises ValueError if a task cannot be judged, or is of the gold family."""
    tasks = list_tasks(sources, split=split, level=level, family=family)
    gold_families = {task.family for task in list_tasks(split="gold")}
    if held_out := [task.id for task in tasks if task.split == "gold" or task.family in gold_families]:
        raise ValueError(f"{held_out[0]} is of the held-out gold family, which is never exported")
    return rows(verifier, trainer, tasks, prompting)


def rows(
    verifier: Verifier, trainer: Trainer, tasks: list[TaskInfo], prompting: Prompting | None = None
) -> list[dict[str, Any]]:
    def row(numbered: tuple[int, TaskInfo]) -> dict[str, Any]:
        index, task = numbered
        try:
            prompt = (prompting or Prompting()).messages(verifier, task.id)
        except Unscorable as cause:
            raise ValueError(f"{task.id} cannot be judged: {cause}") from None
        source, about = read_task(task.id)[1], {"task": task.id, "split": task.split, "family": task.family or ""}
        if trainer != "verl":
            return {"prompt": prompt, "reference": source, **about}
        return {
            "data_source": f"kernel_contract/{task.split}",
            "prompt": prompt,
            "ability": "kernel",
            "reward_model": {"style": "rule", "ground_truth": source},
            "extra_info": {"index": index, **about},
        }

    return list(in_order(row, enumerate(tasks), verifier.jobs))
