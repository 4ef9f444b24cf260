"""Tasks as a prompt dataset. Each row holds its task's source, so it works on any machine."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal

from kernel_contract.core.brief import Brief
from kernel_contract.core.errors import Unscorable
from kernel_contract.env.prompting import Prompting
from kernel_contract.generator.briefs import Briefs
from kernel_contract.tasks.catalog import Sources, TaskInfo, list_tasks, read_task
from kernel_contract.verifier.parallel import in_order
from kernel_contract.verifier.public import Verifier

Trainer = Literal["trl", "verl", "verifiers"]
_MANY = 4  # For fewer tasks, a judge is quicker than reading a large folder's index.
_AT_ONCE = 1024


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
    return rows(verifier, trainer, trainable(sources, split=split, level=level, family=family), prompting)


def first_held_out(tasks: Iterable[TaskInfo]) -> TaskInfo | None:
    gold_families = {task.family for task in list_tasks(split="gold")}
    return next((task for task in tasks if task.split == "gold" or task.family in gold_families), None)


def trainable(sources: Sources, **filters: Any) -> list[TaskInfo]:
    tasks = list_tasks(sources, **filters)
    if held_out := first_held_out(tasks):
        raise ValueError(f"{held_out.id} is of the held-out gold family, which is never exported")
    return tasks


def rows(
    verifier: Verifier, trainer: Trainer, tasks: list[TaskInfo], prompting: Prompting | None = None
) -> list[dict[str, Any]]:
    return list(each_row(verifier, trainer, tasks, prompting))


def each_row(
    verifier: Verifier, trainer: Trainer, tasks: list[TaskInfo], prompting: Prompting | None = None
) -> Iterator[dict[str, Any]]:
    briefs, prompts = Briefs(verifier), prompting or Prompting()

    def stored(task: TaskInfo) -> Brief | None:
        with suppress(Unscorable):  # A judge gives the cause.
            return briefs.stored(task.id, read_task(task.id)[1]) if len(tasks) >= _MANY else None
        return None

    def described(task: TaskInfo) -> Brief:
        try:
            return verifier.desk.describe(task.id)
        except Unscorable as cause:
            raise ValueError(f"{task.id} cannot be judged: {cause}") from None

    for start in range(0, len(tasks), _AT_ONCE):
        known = [(task, stored(task)) for task in tasks[start : start + _AT_ONCE]]
        asked = in_order(described, [task for task, brief in known if not brief], verifier.jobs)
        for index, (task, brief) in enumerate(known, start):
            brief = brief or next(asked)
            yield _row(trainer, index, task, brief.source, prompts.messages(verifier, task.id, brief))


def _row(trainer: Trainer, index: int, task: TaskInfo, source: str, prompt: list[dict[str, str]]) -> dict[str, Any]:
    about = {"task": task.id, "split": task.split, "family": task.family or ""}
    if trainer != "verl":
        return {"prompt": prompt, "reference": source, **about}
    return {
        "data_source": f"kernel_contract/{task.split}",
        "prompt": prompt,
        "ability": "kernel",
        "reward_model": {"style": "rule", "ground_truth": source},
        "extra_info": {"index": index, **about, "level": task.level or 0},
    }
