"""One episode is one task. The policy replies with a kernel, and may repair it from the feedback."""

import math
import os
import warnings
from collections.abc import Iterable
from typing import Any

import gymnasium

from kernel_contract.core.best import Pay
from kernel_contract.core.errors import Unscorable
from kernel_contract.env.curriculum import Curriculum
from kernel_contract.env.episode import Episode, Rules
from kernel_contract.env.prompting import Examples, Prompting, Text, as_text
from kernel_contract.env.spaces import AnyText
from kernel_contract.tasks.catalog import Sources, expand, is_gold, list_tasks
from kernel_contract.verifier.public import Verifier


class KernelContractEnv(gymnasium.Env[str, str]):
    """Observations and actions are text. `docs/environment.md` describes the episode and `info`.

    Further keyword arguments go to a Verifier of its own. Pass `verifier` instead to share one.
    """

    def __init__(
        self,
        tasks: Sources = None,
        *,
        split: str | Iterable[str] | None = None,
        level: int | Iterable[int] | None = None,
        family: str | Iterable[str] | None = None,
        curriculum: bool | Curriculum = False,
        max_turns: int = 1,
        stop_on_pass: bool = True,
        pay: Pay = "own",
        prompt_template: Text | None = None,
        system_prompt: Text | None = None,
        examples: Examples = (),
        unscored_reward: float = math.nan,
        verifier: Verifier | None = None,
        render_mode: None = None,
        **options: Any,
    ) -> None:
        self.curriculum = curriculum if isinstance(curriculum, Curriculum) else None
        if not self.curriculum and curriculum not in (True, False, None):
            raise ValueError(f"curriculum must be True, False or a Curriculum, not {curriculum!r}")
        if self.curriculum and not (tasks is split is level is family is None):
            raise ValueError("a Curriculum has its own tasks, so give no tasks, split, level or family with it")
        if tasks is None and split is None:
            split = "train"
        if self.curriculum:
            self._tasks = [task.id for task in self.curriculum.tasks]
        elif split is level is family is None:
            self._tasks = list(expand(tasks))  # A broken one gives unscored steps, and the rest go on.
        else:
            self._tasks = [task.id for task in list_tasks(tasks, split=split, level=level, family=family)]
        if not self._tasks:
            raise ValueError("tasks is empty; give at least one built-in id or problem file")
        self._evaluates_gold = split == "gold"
        for task in () if self.curriculum else self._tasks:  # A Curriculum has no gold task.
            self._check_held_out(task)
        if curriculum and not self.curriculum:
            self.curriculum = Curriculum(list_tasks(self._tasks, split=split))
        self._rules = Rules(max_turns, stop_on_pass, pay)
        self._prompting = Prompting(prompt_template, system_prompt, examples)
        if verifier and options:
            raise ValueError(f"{', '.join(options)} cannot be combined with verifier; set them on the Verifier")
        self._verifier, self._owns_verifier = verifier or Verifier(**options), verifier is None
        self._unscored_reward = unscored_reward
        self._episode: Episode | None = None  # None between episodes.
        self.observation_space, self.action_space = AnyText(), AnyText()

    def _check_held_out(self, task: str) -> None:
        if not self._evaluates_gold and is_gold(task):
            raise ValueError(
                f'{task} is held out from training; to evaluate on it, make an environment with split="gold"'
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        """Start an episode on a random task, or on `options["task"]`. Equal seeds give equal tasks and inputs."""
        super().reset(seed=seed)
        self._end_episode()
        if self.curriculum:
            drawn = self.curriculum.draw(int(self.np_random.integers(2**53))).id
        else:
            drawn = self._tasks[self.np_random.integers(len(self._tasks))]
        task = os.fspath((options or {}).get("task", drawn))
        self._check_held_out(task)
        self._episode = Episode(self._verifier, task, int(self.np_random.integers(2**53)), self._rules)
        try:
            messages, fault = self._prompting.messages(self._verifier, task), ""
        except Unscorable as cause:
            fault = str(cause)
            text = f"This task cannot be judged, and any reply will be unscored. Cause: {fault}"
            messages = [{"role": "user", "content": text}]
            warnings.warn(f"{task}: {fault}", stacklevel=2)
        info = {"task": task, "turn": 0, "scored": False, "outcome": "", "reason": fault, "best_reward": 0.0}
        return as_text(messages), info | {"messages": messages}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if (episode := self._episode) is None:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset() first")
        verdict, paid, feedback, last = episode.step(action)
        # Each key keeps one type: a vector environment takes the type from its first member.
        info = {
            "task": episode.task,
            "turn": len(episode.verdicts) + (paid is None),
            "scored": paid is not None,
            "outcome": verdict.outcome,
            "reason": verdict.reason,
            "best_reward": episode.best.reward,
            "verdict": verdict,
        }
        if last:
            self._end_episode(unscored=paid is None)
        return feedback, self._unscored_reward if paid is None else paid, episode.over, paid is None, info

    def _end_episode(self, *, unscored: bool = False) -> None:
        """One that is given up counts too, if it had a reply."""
        episode, self._episode = self._episode, None
        if self.curriculum and episode and (episode.verdicts or unscored):
            task = os.fspath(episode.task)
            if task in self.curriculum:
                self.curriculum.record(task, [episode.best.reward if episode.verdicts else None])

    def close(self) -> None:
        if self.curriculum:
            self._end_episode()
        if self._owns_verifier:
            self._verifier.close()
