"""Progress and time left on standard error, and verdicts to W&B."""

import time
from collections import Counter
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from kernel_contract.core.errors import shorten
from kernel_contract.runs.records import Entry
from kernel_contract.tracking.wandb_log import WandbLog

_LINE_SECONDS = 15.0  # Between lines, when the output is a log and not a terminal.
_MOST_COMPLAINTS = 10


class Display:
    def __init__(self, wandb_project: str | None, **wandb_init: Any) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._log = WandbLog(wandb_project, **wandb_init) if wandb_project else None
        self.outcomes = Counter[str]()
        self._complaints = 0

    def start(self, total: int, outcomes: Counter[str]) -> None:
        self._total, self.outcomes, self._before = total, outcomes.copy(), outcomes.total()
        self._started = self._last_line = time.monotonic()
        if self._before:
            self._console.print(f"Resuming: {self._before:,} of {total:,} are done.")
        self._task = self._bar.add_task("", total=total, completed=self._before)
        self._bar.start()

    def add(self, entry: Entry) -> None:
        self.log(entry)
        self.count(entry.outcome)

    def log(self, entry: Entry) -> None:
        if self._log:
            self._log.log([entry])
        if entry.outcome == "unscored":
            self.complain(f"{entry.id} is unscored: {entry.reason}")

    def count(self, outcome: str) -> None:
        self.outcomes[outcome] += 1
        done, now = self.outcomes.total(), time.monotonic()
        left = timedelta(seconds=round((now - self._started) / (done - self._before) * (self._total - done)))
        self._bar.update(self._task, completed=done, description=f"{left} left. {self.summary}")
        if not self._console.is_terminal and now - self._last_line > _LINE_SECONDS:
            self._last_line = now
            self._console.print(f"{done:,}/{self._total:,}, {left} left. {self.summary}")

    def complain(self, message: str) -> None:
        self._complaints += 1
        if self._complaints <= _MOST_COMPLAINTS:
            self._console.print(shorten(message, 400))

    @property
    def summary(self) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in self.outcomes.most_common())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if self._log:
            self._log.close()
