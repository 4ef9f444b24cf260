"""The supply of runners, with one kept warm for the next candidate."""

import shutil
from pathlib import Path

from kernel_contract.core.errors import Unscorable
from kernel_contract.sandbox import protocol
from kernel_contract.sandbox.confine import missing_essentials
from kernel_contract.sandbox.fork_server import ForkServer
from kernel_contract.sandbox.process import Runner


class Runners:
    def __init__(self, server: ForkServer, *, on_gpu: bool, strict: bool) -> None:
        self._server, self._on_gpu, self._strict = server, on_gpu, strict
        self._spare: Runner | None = None

    def spawn(self, *, confined: bool, scratch: Path | None = None) -> Runner:
        scratch = scratch or self._server.new_scratch()
        return Runner(self._server, scratch, protocol.Start(self._on_gpu, takes_turns=confined), confined=confined)

    def precompile(self, runner: Runner, request: protocol.Precompile) -> None:
        """In the runner's folder, and for no longer than the runner lives."""
        runner.companion = Runner(self._server, runner.scratch, request, confined=True)
        runner.companion.memory_limit = runner.memory_limit

    def prepare(self) -> None:
        """Let the next candidate's runner open its context and load its libraries while other work goes on."""
        if self._spare is None:
            self._spare = self.spawn(confined=True)
            if self._on_gpu:
                self._spare.send(protocol.WarmUp())

    def settle(self) -> None:
        """Wait until nothing of ours is using the GPU."""
        if self._spare:
            self._spare.settle()

    def drop_spare(self) -> None:
        if self._spare:
            discard(self._spare)
        self._spare = None

    def take(self, scratch: Path | None = None) -> Runner:
        """A confined runner that no candidate has touched. Pass `scratch` to keep a candidate's compile cache."""
        if scratch is None and self._spare:
            runner, self._spare = self._spare, None
        else:
            runner = self.spawn(confined=True, scratch=scratch)
        try:
            runner.settle()
            if self._strict and (missing := missing_essentials(runner.confinement)):
                raise Unscorable(f"confinement is required, and this kernel offers no {' or '.join(missing)}")
        except Unscorable:
            discard(runner)
            raise
        return runner


def discard(runner: Runner) -> None:
    runner.end()
    shutil.rmtree(runner.scratch, ignore_errors=True)
