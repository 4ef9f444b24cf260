"""One candidate's rehearsals: processes with no GPU that compile its kernels ahead of its calls."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kernel_contract.core.clock import clock
from kernel_contract.judge.crashes import readable
from kernel_contract.judge.supply import Runners
from kernel_contract.sandbox.process import Runner, RunnerLost
from kernel_contract.sandbox.protocol import Failure, Load, Precompile
from kernel_contract.scheduler.lease import Lease

_START_SECONDS = 5.0  # Before it compiles.


class Rehearsals:
    def __init__(self, runners: Runners, lease: Lease, load: Load, memory_limit: float, timeout: float) -> None:
        self._runners, self._lease, self._load, self._memory_limit = runners, lease, load, memory_limit
        self._timeout = timeout
        # What the rehearsal of the first calls has left.
        self.folder: Path | None = None
        self.seconds = 0.0
        self.gave_up: str | None = None  # On a kernel that is slow to compile.

    def of_first_calls(self, request: Precompile, grace: int) -> Failure | None:
        """Before there is a runner. Gives the first call's error, which may be the rehearsal's own."""
        limit = grace * self._timeout
        with self._waiting():
            process = self._runners.rehearse(replace(request, load=self._load, first_limit=limit))
            process.memory_limit, self.folder = self._memory_limit, process.scratch
            try:
                failure = process.wait(2 * limit + _START_SECONDS).failure  # Triton and ptxas may each reach it.
            finally:
                self.seconds = process.elapsed.read()
                process.end()
            self.gave_up = failure.message if failure and failure.kind == "slow_compile" else None
            return failure and failure.model_copy(update={"message": readable(failure.message, process.scratch)})
        return None

    def start(self, runner: Runner, request: Precompile) -> None:
        """For its later calls, while it makes the earlier ones."""
        self.stop(runner)
        if runner.alive:
            self._runners.precompile(runner, request)

    def finish(self, runner: Runner) -> None:
        """Wait for it, so that the runner need not compile with much memory in hand."""
        if runner.companion and runner.companion.alive:
            with self._waiting():
                runner.companion.wait(self._timeout / 4)
        self.stop(runner)

    def stop(self, runner: Runner) -> None:
        companion, runner.companion = runner.companion, None
        if companion:
            companion.end()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        with self._lease.hold("none"), clock("compiling and building"), suppress(RunnerLost):
            yield
