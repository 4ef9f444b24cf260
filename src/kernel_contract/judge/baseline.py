"""The reference in a runner of its own, so that it is timed by the same code as a candidate and out of its reach."""

from collections.abc import Sequence

from kernel_contract.core.errors import Unscorable
from kernel_contract.judge.runners import Runners, discard
from kernel_contract.sandbox import protocol
from kernel_contract.sandbox.process import Runner, RunnerLost
from kernel_contract.tasks.task import Task

MODEL = 0
_TIMEOUT = 900  # torch.compile can take minutes.


class Baseline:
    def __init__(self, runners: Runners, kind: str) -> None:
        self._default, self._runners = kind, runners
        self.kind = kind  # Of the task that is loaded.
        self._runner: Runner | None = None
        self._loaded: str | None = None

    @property
    def runner(self) -> Runner:
        assert self._runner
        return self._runner

    def prepare(self, task: Task, seed: int) -> None:
        """Start loading a task's model. It returns at once."""
        if self._runner is None or not self._runner.alive:
            self.close()
            self._runner = self._runners.spawn(confined=False)  # Problems are trusted, and may import anything.
        if self._loaded != task.problem.digest:
            self._loaded = task.problem.digest
            named = task.problem.contract.baseline
            self.kind = named or self._default
            source = "from {} import {} as Model".format(*named.split(":")) if named else task.problem.source
            self._runner.send(protocol.Load(source, "Model"))
            arguments = task.arguments((), seed)
            self._runner.send(protocol.Build(MODEL, arguments, seed, None, task.training, self.kind == "compile"))

    def settle(self) -> None:
        """Wait until the model is built."""
        self.ask(protocol.Attach(0))

    def ask(self, request: protocol.Request, descriptors: Sequence[int] = ()) -> protocol.Reply:
        try:
            self.runner.settle()
            reply = self.runner.ask(request, _TIMEOUT, descriptors)
            if reply.failure:
                raise Unscorable(reply.failure.message)
        except (RunnerLost, Unscorable) as error:
            self.close()
            raise Unscorable(f"the baseline cannot be timed: {error}") from None
        return reply

    def release(self) -> None:
        if self._runner and self._runner.alive:
            self.ask(protocol.Attach(0))
            self.ask(protocol.Reserve(0))

    def close(self) -> None:
        if self._runner:
            discard(self._runner)
        self._runner = self._loaded = None
