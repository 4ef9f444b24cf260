"""Gate breakdowns in Weights & Biases. Whatever goes wrong with it, the caller goes on."""

import threading
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, Self

from kernel_contract.core.errors import describe
from kernel_contract.core.verdict import Verdict
from kernel_contract.tracking.groups import Groups
from kernel_contract.tracking.labelled import labelled, with_task
from kernel_contract.tracking.slices import Families, Judgings, Slices
from kernel_contract.tracking.tables import Failures, Tasks

_PREFIX = "kernel_contract/"
_AXIS = f"{_PREFIX}samples"
_HISTOGRAMS = {name: name for name in ("reward", "speedup", "own_share")}
_TIMES = {"judge/seconds": "seconds", "judge/queue_seconds": "queue_seconds"}
_MOST_IN_A_HISTOGRAM, _MOST_TURNS = 4096, 8
_RETRY_SECONDS = 300.0
# W&B keeps every version of a table, so the pause between two grows to a tenth of the run's age.
_LEAST_TABLE_SECONDS, _MOST_TABLE_SECONDS = 60.0, 3600.0


class WandbLog:
    """Joins the active run, and adds one point to each of its steps without ever advancing them.

    With no active run it starts one in `project`, with a point for every `window` verdicts. With no project either, it
    logs nothing. Further keyword arguments go to `wandb.init`. It may be shared between threads.
    """

    def __init__(self, project: str | None = "kernel-contract", *, window: int = 32, **init: Any) -> None:
        self._project, self._window, self._init = project, window, init
        self._lock = threading.Lock()
        self._run: Any = None
        self._own_run: Any = None
        self._step: int | None = None
        self._families, self._judgings, self._groups = Families(), Judgings(), Groups()
        self._failures, self._tasks = Failures(), Tasks()
        self._samples, self._started = 0, time.monotonic()
        self._next_table = self._next_try = 0.0
        self._new_point()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._project, self._window, self._init)

    def log(self, verdicts: Iterable[Verdict], replies: Iterable[str] | None = None) -> None:
        """With each verdict's reply, the table of failures shows its code."""
        given = list(verdicts)
        if replies is not None:
            given = [labelled(verdict, completion=reply) for verdict, reply in zip(given, replies, strict=True)]
        self._guarded(lambda: self._log(given))

    def close(self) -> None:
        """Log what is left. A run that this object started is finished, and a joined one is left open."""
        self._next_table = self._next_try = 0.0
        if self._run:
            self._guarded(self._finish)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _guarded(self, work: Callable[[], None]) -> None:
        with self._lock:
            if time.monotonic() >= self._next_try:
                try:
                    work()
                except Exception as error:
                    self._next_try = time.monotonic() + _RETRY_SECONDS if self._run else float("inf")
                    warnings.warn(f"W&B logging failed, and work goes on without it: {describe(error)}", stacklevel=3)

    def _attach(self) -> bool:
        try:
            wandb = import_module("wandb")
        except ImportError:
            if self._project is None:
                return False
            raise ImportError("wandb is not installed; it comes with the extra named wandb") from None
        if wandb.run is None and self._project is not None and self._run is None:
            self._own_run = wandb.init(project=self._project, **{"settings": {"init_timeout": 30}} | self._init)
        if wandb.run is not None and wandb.run is not self._run:
            self._run, self._step = wandb.run, None
            self._new_point()
            self._run.define_metric(_AXIS)
            self._run.define_metric(f"{_PREFIX}*", step_metric=_AXIS, step_sync=False)
        return wandb.run is not None

    def _new_point(self) -> None:
        self._point, self._point_at = Slices(self._families, _MOST_TURNS), self._samples
        self._values = defaultdict[str, deque[float]](lambda: deque(maxlen=_MOST_IN_A_HISTOGRAM))
        self._sent: dict[str, float] = {}

    def _log(self, verdicts: list[Verdict]) -> None:
        if not verdicts or not self._attach():
            return
        joined = self._run is not self._own_run
        if joined and (step := self._run.step) != self._step:
            self._step, self._groups = step, Groups()  # A task keeps its seed for many steps.
            self._new_point()
        for verdict in verdicts:
            self._add(verdict)
        if joined or self._samples - self._point_at >= self._window:
            self._send()

    def _add(self, verdict: Verdict) -> None:
        sample = self._judgings.once(with_task(verdict))
        self._point.add(sample, spread := self._groups.add(sample))
        if sample.is_check:
            return
        self._samples += 1
        self._failures.add(self._samples, sample)
        self._tasks.add(self._samples, sample, spread)
        for key, name in (_HISTOGRAMS | _TIMES if sample.seconds else _HISTOGRAMS).items():
            if (value := getattr(sample, name)) is not None:
                self._values[key].append(value)

    def _send(self) -> None:
        wandb, own = import_module("wandb"), self._run is self._own_run
        # Uncommitted values join the trainer's current step, and a later call replaces those that have changed.
        figures = self._point.figures() | self._point.counts()
        data: dict[str, Any] = {name: value for name, value in figures.items() if value != self._sent.get(name)}
        data |= {name: wandb.Histogram(list(values), num_bins=32) for name, values in self._values.items()}
        data |= {"samples": self._samples} | self._tables_due(wandb)
        self._run.log({_PREFIX + name: value for name, value in data.items()}, commit=own)
        self._sent = figures
        if own:
            self._new_point()

    def _tables_due(self, wandb: Any) -> dict[str, Any]:
        if (now := time.monotonic()) < self._next_table:
            return {}
        self._next_table = now + min(max((now - self._started) / 10, _LEAST_TABLE_SECONDS), _MOST_TABLE_SECONDS)
        tables: dict[str, Failures | Tasks] = {"failures": self._failures, "tasks": self._tasks}
        due = {name: table.take() for name, table in tables.items() if table.changed}
        return {name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows]) for name, rows in due.items()}

    def _finish(self) -> None:
        run, own = self._run, self._run is self._own_run
        try:
            if import_module("wandb").run is run:
                if not own and run.step != self._step:
                    self._new_point()
                self._send()
        finally:
            self._run = self._own_run = None
            if own:
                run.finish()


def _rebuild(project: str | None, window: int, init: dict[str, Any]) -> WandbLog:
    return WandbLog(project, window=window, **init)
