"""A batch's figures, for TRL's log and for W&B. TRL gathers the names from all ranks, so ranks may differ."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from kernel_contract.tracking.groups import Groups
from kernel_contract.tracking.labelled import Labelled, labelled, with_task
from kernel_contract.tracking.slices import Families, Judgings, Slices
from kernel_contract.tracking.wandb_log import WandbLog

_families = Families()


def from_row(sample: Labelled, columns: dict[str, Any], number: int) -> Labelled:
    """What the dataset's row says of its task comes before what the task's source does."""
    row = {name: columns[name][number] for name in ("reference", "task", "split", "family") if columns.get(name)}
    given = {name: str(value) for name, value in row.items() if value}
    source = given.pop("reference", None)
    return with_task(labelled(sample, **{"split": "train"} | given), source)


def log_batch(samples: list[Labelled], log_metric: Callable[[str, float], None] | None, log: WandbLog | None) -> None:
    trainer = getattr(log_metric, "__self__", None)  # TRL gives a reward function no other way to it.
    trainer = trainer if hasattr(trainer, "callback_handler") else None
    if log_metric:
        figures = _figures(samples)
        if trainer:
            from kernel_contract.trainers.trl_callback import DropIdleGates

            DropIdleGates.join(trainer)
            gates = {gate for sample in samples for gate in sample.gates}
            scored = [name.removesuffix("accepted/loose") for name in figures if name.endswith("accepted/loose")]
            figures = {f"{prefix}gate_failure/{gate}": 0.0 for prefix in scored for gate in gates} | figures
        for name, value in figures.items():
            log_metric(f"contract/{name}", value)
    if log and (not trainer or trainer.model.training):  # Evaluation's rows need not name a split.
        batch = uuid4().hex  # A task keeps its seed for many batches, whose policies differ.
        log.log(labelled(sample, model=batch) for sample in samples if sample.split == "train")


def _figures(samples: list[Labelled]) -> dict[str, float]:
    slices, groups, judgings = Slices(_families), Groups(), Judgings()
    for sample in samples:
        slices.add(judgings.once(sample), groups.add(sample))
    return slices.figures(overall=False)
