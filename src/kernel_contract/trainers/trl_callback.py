"""TRL averages a figure over the ranks and batches that give it, so each must give a 0 for a gate that it never ran."""

import re
from typing import Any

from transformers import TrainerCallback

_OURS = re.compile(r"(.*_)?contract/[^/]+/(turn\d+/)?gate_failure/.+")


class DropIdleGates(TrainerCallback):
    """Takes that 0 out again if none of them ran the gate."""

    @classmethod
    def join(cls, trainer: Any) -> None:
        if not any(isinstance(each, cls) for each in trainer.callback_handler.callbacks):
            trainer.callback_handler.callbacks.insert(0, cls())  # Before those that write to trackers.

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **others: Any) -> None:
        for name in list(filter(_OURS.fullmatch, logs)):
            if name.replace("/gate_failure/", "/gate_failure_when_run/") not in logs:
                del logs[name]
                state.log_history[-1].pop(name, None)
