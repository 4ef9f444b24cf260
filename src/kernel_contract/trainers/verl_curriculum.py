"""A curriculum for verl, in two halves: its dataset draws the rows, and its replay buffer records their rewards."""

import random
from collections import defaultdict
from typing import Any, ClassVar

import transfer_queue  # type: ignore[import-not-found]
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.utils.dataset.rl_dataset import RLHFDataset

from kernel_contract.core.errors import BadOption
from kernel_contract.env.curriculum import Curriculum
from kernel_contract.tasks.catalog import TaskInfo
from kernel_contract.trainers.drawing import learn

__all__ = ["CurriculumBuffer", "CurriculumDataset"]


class CurriculumDataset(RLHFDataset):
    """For `data.custom_cls`. verl makes its validation set from the same class, and that is left as it is."""

    training: ClassVar["CurriculumDataset | None"] = None  # verl builds both halves in one process, and links neither.

    def __init__(self, data_files: Any, tokenizer: Any, config: Any, **given: Any) -> None:
        if config.train_files == config.val_files:
            raise BadOption("with a curriculum, data.val_files must differ from data.train_files")
        if config.dataloader_num_workers:
            raise BadOption("a data loader's workers never see the rewards; set data.dataloader_num_workers=0")
        super().__init__(data_files, tokenizer, config, **given)
        self.curriculum: Curriculum | None = None
        self._draws = 0
        if data_files == config.train_files:
            rows = list(self.dataframe["extra_info"]) if "extra_info" in self.dataframe.column_names else [{}]
            if not all(row and row.get("task") for row in rows):
                raise BadOption("a curriculum needs each row's extra_info.task; kcontract export writes such rows")
            self.curriculum = Curriculum(map(_task, rows))
            self._row_of = {row["task"]: number for number, row in enumerate(rows)}
            CurriculumDataset.training = self

    def __getitem__(self, item: int) -> Any:
        if self.curriculum:
            self._draws += 1
            seed = random.Random(f"{self.config.get('seed')} {self._draws}").getrandbits(53)
            item = self._row_of[self.curriculum.draw(seed).id]
        return super().__getitem__(item)

    def state_dict(self) -> dict[str, Any]:
        return {"draws": self._draws, "curriculum": self.curriculum and self.curriculum.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.curriculum:
            self.curriculum.load_state_dict(state["curriculum"])
            self._draws = state["draws"]


class CurriculumBuffer(ReplayBuffer):
    """For `trainer.v1.sampler.custom_sampler`."""

    def __init__(self, trainer_mode: str, **given: Any) -> None:
        if trainer_mode != "sync":
            raise BadOption(f"the curriculum needs trainer.v1.trainer_mode=sync, not {trainer_mode}")
        super().__init__(trainer_mode, **given)

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, Any]]:
        if not ((dataset := CurriculumDataset.training) is not None and dataset.curriculum):
            raise BadOption("CurriculumBuffer needs data.custom_cls to name CurriculumDataset")
        batch, metrics = super().sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        if partition_id == "train":
            metrics = metrics | learn(dataset.curriculum, _groups(batch.keys))
        return batch, metrics


def _task(row: dict[str, Any]) -> TaskInfo:
    return TaskInfo(
        row["task"], row.get("split") or "train", row.get("level") or None, row.get("family") or None, (), False, ""
    )


def _groups(keys: list[str]) -> list[tuple[dict[str, Any], list[float | None]]]:
    fields = ["extra_info", "extra_fields", "rm_scores"]
    data = transfer_queue.kv_batch_get(keys=keys, partition_id="train", select_fields=fields)
    rows, rewards = {}, defaultdict[str, list[float | None]](list)
    for key, about, extra, scores in zip(keys, *(list(data[field]) for field in fields), strict=True):
        group = key.split("_")[0]  # A key is GROUP_ROLLOUT_OUTPUT.
        rows[group] = getattr(about, "data", about)  # tensordict may wrap what is not a tensor.
        scored = getattr(extra, "data", extra).get("reward_extra_info", {}).get("scored", 1)
        rewards[group].append(float(scores.sum()) if scored else None)
    return [(row, rewards[group]) for group, row in rows.items()]
