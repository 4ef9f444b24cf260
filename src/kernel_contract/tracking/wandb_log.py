"""Gate breakdowns in Weights & Biases. Whatever goes wrong with it, the caller goes on."""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, Self

from kernel_contract.core.errors import describe, shorten
from kernel_contract.core.verdict import Verdict
from kernel_contract.tracking.breakdown import breakdown

_PREFIX = "kernel_contract/"
_AXIS = f"{_PREFIX}samples"
_FAILURE_COLUMNS = ["sample", "id", "task", "outcome", "gates", "loose_pass", "reason"]
_MOST_FAILURES, _MOST_IN_A_POINT = 500, 4096
_TABLE_SECONDS, _RETRY_SECONDS = 60.0, 300.0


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
        self._point = deque[Verdict](maxlen=_MOST_IN_A_POINT)
        self._failures = deque[list[Any]](maxlen=_MOST_FAILURES)
        self._samples = self._table_at = 0
        self._next_table = self._next_try = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._project, self._window, self._init)

    def log(self, verdicts: Iterable[Verdict]) -> None:
        given = list(verdicts)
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
            self._run.define_metric(_AXIS)
            self._run.define_metric(f"{_PREFIX}*", step_metric=_AXIS, step_sync=False)
        return wandb.run is not None

    def _log(self, verdicts: list[Verdict]) -> None:
        if not verdicts or not self._attach():
            return
        joined = self._run is not self._own_run
        if joined and (step := self._run.step) != self._step:
            self._step = step
            self._point.clear()
        for verdict in verdicts:
            self._samples += 1
            self._point.append(verdict)
            if verdict.outcome != "pass":
                reason = next((gate.reason for gate in verdict.failures.values()), verdict.reason)
                row = [verdict.id or "", verdict.task, verdict.outcome, " ".join(verdict.failures), verdict.loose_pass]
                self._failures.append([self._samples, *row, shorten(reason, 500)])
        if joined or len(self._point) >= self._window:
            self._send()

    def _send(self) -> None:
        wandb, own = import_module("wandb"), self._run is self._own_run
        data: dict[str, Any] = {"samples": self._samples} | breakdown(self._point)
        for name in ("reward", "speedup", "own_share"):
            if values := [value for verdict in self._point if (value := getattr(verdict, name)) is not None]:
                data[name] = wandb.Histogram(values, num_bins=32)
        if self._failures and self._failures[-1][0] > self._table_at and time.monotonic() >= self._next_table:
            data["failures"] = wandb.Table(columns=_FAILURE_COLUMNS, data=list(self._failures))
            self._table_at, self._next_table = self._samples, time.monotonic() + _TABLE_SECONDS
        # Uncommitted values join the trainer's current step, and a later call replaces them with the fuller point.
        self._run.log({_PREFIX + name: value for name, value in data.items()}, commit=own)
        if own:
            self._point.clear()

    def _finish(self) -> None:
        run, own = self._run, self._run is self._own_run
        try:
            if import_module("wandb").run is run:
                if not own and run.step != self._step:
                    self._point.clear()
                self._send()
        finally:
            self._run = self._own_run = None
            if own:
                run.finish()


def _rebuild(project: str | None, window: int, init: dict[str, Any]) -> WandbLog:
    return WandbLog(project, window=window, **init)
