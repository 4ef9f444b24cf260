"""A wrapper that sends each step's verdict to W&B."""

from typing import Any, SupportsFloat
from uuid import uuid4

import gymnasium

from kernel_contract.tracking.labelled import labelled, with_task
from kernel_contract.tracking.wandb_log import WandbLog


class LogToWandb(gymnasium.Wrapper[str, str, str, str], gymnasium.utils.RecordConstructorArgs):
    """Keyword arguments go to a `WandbLog` of its own. Pass `log` instead to share one between environments."""

    def __init__(self, env: gymnasium.Env[str, str], log: WandbLog | None = None, **options: Any) -> None:
        if log and options:
            raise ValueError(f"{', '.join(options)} cannot be combined with log; set them on the WandbLog")
        gymnasium.utils.RecordConstructorArgs.__init__(self, log=log, _disable_deepcopy=True, **options)
        gymnasium.Wrapper.__init__(self, env)
        self._log, self._owns_log = log or WandbLog(**options), log is None
        self._episode: str | None = None

    def step(self, action: str) -> tuple[str, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        info, reply = result[4], action if isinstance(action, str) else None
        if (turn := info.get("turn")) == 1:
            self._episode = uuid4().hex
        place = {"episode": self._episode, "turn": turn, "best_reward": info.get("best_reward")}
        self._log.log([with_task(labelled(info["verdict"], completion=reply, **place), info.get("task"))])
        return result

    def close(self) -> None:
        if self._owns_log:
            self._log.close()
        super().close()
