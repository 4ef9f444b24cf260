"""TRL's GRPOTrainer, with a curriculum in place of its training set."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object  # type: ignore[import-untyped]
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from kernel_contract.core.errors import BadOption
from kernel_contract.env.curriculum import Curriculum
from kernel_contract.env.prompting import Prompting
from kernel_contract.trainers.drawing import drawn_rows, learn, refuse_gold_family
from kernel_contract.verifier.public import Verifier

__all__ = ["CurriculumTrainer"]
FILE = "curriculum.json"


class CurriculumTrainer(GRPOTrainer):
    """Takes GRPOTrainer's arguments, less `train_dataset`. `verifier` makes the prompts of the tasks that are drawn.

    A data loader reads ahead of the rewards, and again on resuming. So it is given blank rows, which only say which
    rollouts form a group, and each group's task is drawn just before its replies are generated.
    """

    def __init__(
        self,
        model: Any,
        *,
        args: GRPOConfig,
        curriculum: Curriculum,
        verifier: Verifier,
        prompting: Prompting | None = None,
        **given: Any,
    ) -> None:
        if "train_dataset" in given:
            raise BadOption("the curriculum chooses the tasks, so give no train_dataset")
        if args.max_steps <= 0:
            raise BadOption("a curriculum has no epochs, so set max_steps")
        refuse_gold_family(curriculum)
        self.curriculum, self._verifier, self._prompting = curriculum, verifier, prompting
        self._groups: list[int] = []  # Of each rollout in the batch, over all ranks.
        self._rows: dict[int, dict[str, Any]] = {}
        # An epoch must hold whole optimiser steps, since its end forces one.
        groups = args.generation_batch_size // args.num_generations * args.gradient_accumulation_steps
        blanks = [{"prompt": [{"role": "user", "content": ""}], "group": group} for group in range(groups)]
        super().__init__(model, args=args, train_dataset=Dataset.from_list(blanks), **given)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        if self.model.training:
            self._groups = gather_object([blank["group"] for blank in inputs])
            groups, rows = list(dict.fromkeys(self._groups)), []
            if self.accelerator.is_main_process:  # Ranks could disagree on whether a task can be judged.
                seed = f"{self.args.seed} {self.state.global_step} {self._step}"
                rows = drawn_rows(self.curriculum, self._verifier, self._prompting, len(groups), seed)
            self._rows = dict(zip(groups, broadcast_object_list([rows])[0], strict=True))
            inputs = [dict(self._rows[blank["group"]]) for blank in inputs]
        return super()._generate_and_score_completions(inputs)

    def _calculate_rewards(self, *given: Any, **named: Any) -> torch.Tensor:
        by_function = super()._calculate_rewards(*given, **named)  # (rollouts of all ranks, reward functions)
        if self.model.training:
            total = (by_function * self.reward_weights.to(by_function.device)).nansum(dim=1)
            self._learn(total.masked_fill(by_function.isnan().all(dim=1), torch.nan).tolist())
        return by_function

    def _learn(self, rewards: list[float]) -> None:
        by_group = defaultdict(list)
        for group, reward in zip(self._groups, rewards, strict=True):
            by_group[group].append(reward)
        for name, value in learn(self.curriculum, [(row, by_group[n]) for n, row in self._rows.items()]).items():
            self._metrics["train"][name].append(value)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # First, so that a checkpoint that can be resumed always has it.
            self.curriculum.save(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}", FILE))
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and (path := Path(checkpoint, FILE)).exists():
            self.curriculum.load(path)
        elif checkpoint:
            warnings.warn(f"{checkpoint} was saved without a curriculum, so that starts from here", stacklevel=2)
