"""A wrapper that sends each step's verdict to W&B."""

from typing import Any, SupportsFloat

import gymnasium

from kernel_contract.tracking.wandb_log import WandbLog


class LogToWandb(gymnasium.Wrapper[str, str, str, str], gymnasium.utils.RecordConstructorArgs):
    """Keyword arguments go to a `WandbLog` of its own. Pass `log` instead to share one between environments."""

    def __init__(self, env: gymnasium.Env[str, str], log: WandbLog | None = None, **options: Any) -> None:
        if log and options:
            raise ValueError(f"{', '.join(options)} cannot be combined with log; set them on the WandbLog")
        gymnasium.utils.RecordConstructorArgs.__init__(self, log=log, _disable_deepcopy=True, **options)
        gymnasium.Wrapper.__init__(self, env)
        self._log, self._owns_log = log or WandbLog(**options), log is None

    def step(self, action: str) -> tuple[str, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._log.log([result[4]["verdict"]])
        return result

    def close(self) -> None:
        if self._owns_log:
            self._log.close()
        super().close()
