"""The baseline in a runner of its own, so that it is timed by the same code as a candidate and out of its reach."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from cachetools import LRUCache
from pydantic import BaseModel, PositiveFloat

from kernel_contract.core.errors import Unscorable, about_memory, shorten
from kernel_contract.core.probe import Shape
from kernel_contract.core.settings import Settings
from kernel_contract.judge.findings import Findings
from kernel_contract.judge.supply import Runners, discard
from kernel_contract.sandbox import protocol
from kernel_contract.sandbox.process import Runner, RunnerLost
from kernel_contract.scheduler.lease import Lease
from kernel_contract.tasks import library
from kernel_contract.tasks.task import Task

_TIMEOUT, _CONTENDER_TIMEOUT = 900, 180  # torch.compile can take minutes.
_AS_BEFORE = 1.05
_MOST_TASKS = 64  # For one runner, which keeps all that it has compiled.


class Choice(BaseModel):
    kind: str
    eager_ratio: PositiveFloat | None = None  # Eager's time over its own, from one sitting.
    notes: list[str] = []


class Undisturbed(BaseModel):
    """A baseline's time with no candidate on the GPU."""

    seconds: PositiveFloat


class Baseline:
    """Until a task's `choice` is made, all its `contenders` are loaded. The first of them must work."""

    def __init__(self, runners: Runners, lease: Lease, settings: Settings, findings: Findings) -> None:
        self._runners, self._lease, self._settings, self._findings = runners, lease, settings, findings
        self._runner: Runner | None = None
        self._rehearsal: Runner | None = None
        self._loaded: tuple[str, Shape] | None = None
        self._dropped = LRUCache[str, dict[str, str]](4096)  # By task, and then why each contender is.
        self._served: set[str] = set()
        self._in_use = False
        self.contenders: list[str] = []  # A model's number is its place here.
        self.choice: Choice | None = None

    @property
    def runner(self) -> Runner:
        assert self._runner
        return self._runner

    @property
    def _key(self) -> object:
        return self._task.problem.digest, self._settings.baseline, self._settings.tf32, *self._shape

    def prepare(self, task: Task, seed: int, shape: Shape = ()) -> None:
        """Start loading a task's models. It returns at once."""
        digest = task.problem.digest
        worn = digest not in self._served and len(self._served) >= _MOST_TASKS
        if self._runner is None or not self._runner.alive or worn:
            self.close()
            self._runner = self._runners.spawn(confined=False)  # Problems are trusted, and may import anything.
        self._task, self._seed, self._shape = task, seed, shape
        self._served.add(digest)
        dropped = self._dropped.setdefault(digest, {})
        choice = self._findings.get(Choice, self._key)
        if self._loaded == (digest, shape) and (choice is None or choice.kind in self.contenders):
            self.choice = choice or self.choice
            return
        self._loaded, source = (digest, shape), library.with_library_call(task.problem)
        kinds = [choice.kind] if choice else self._kinds(has_library=source is not None)
        self.contenders = [kind for kind in kinds if kind not in dropped or choice]
        self.choice = choice or (Choice(kind="eager", eager_ratio=1) if kinds == ["eager"] else None)
        self._runner.send(protocol.Load(source or task.problem.source, "Model", self._findings.compile_cache(digest)))
        for number, kind in enumerate(self.contenders):
            entry = None if kind in ("eager", "compile") else library.ENTRY
            arguments, compiled, state = task.arguments(shape, seed), kind == "compile", task.study.state
            self._runner.send(
                protocol.Build(number, arguments, seed, None, task.training, compiled, entry, state=state)
            )

    def rehearse(self, request: Callable[[], protocol.Precompile]) -> None:
        """Start compiling the kernels of a baseline that its task names, if this machine has yet to time it."""
        problem = self._task.problem
        if problem.contract.baseline and not self.choice and (folder := self._findings.compile_cache(problem.digest)):
            self._end_rehearsal()
            load = protocol.Load(library.with_library_call(problem) or "", library.ENTRY, folder)
            self._rehearsal = self._runners.rehearse_trusted(replace(request(), load=load))

    def _end_rehearsal(self) -> None:
        if self._rehearsal:
            discard(self._rehearsal)
        self._rehearsal = None

    def _kinds(self, *, has_library: bool) -> list[str]:
        if named := self._task.problem.contract.baseline:  # Its reference is not meant to be fast, or to compile.
            return [named, "eager"]
        if self._settings.baseline == "best":
            return ["eager", *["library"] * has_library, "compile"]
        return list(dict.fromkeys([self._settings.baseline, "eager"]))

    def drop(self, kind: str, reason: str) -> None:
        """Go on without a contender that fails."""
        if self.choice or kind == self.contenders[0] or about_memory(reason):
            raise Unscorable(reason)
        self._dropped[self._task.problem.digest][kind] = shorten(reason, 300)
        self.close()
        with self._lease.hold("none"):
            self.prepare(self._task, self._seed, self._shape)
            self.settle()

    def choose(self, seconds: dict[str, float]) -> None:
        kind = min(seconds, key=seconds.__getitem__) if self._settings.baseline == "best" else self.contenders[0]
        dropped = self._dropped[self._task.problem.digest]
        ours = Choice(
            kind=kind,
            eager_ratio=seconds["eager"] / seconds[kind] if "eager" in seconds else None,
            notes=[f"{name} is left out of the baselines, because {why}" for name, why in dropped.items()],
        )
        standing = self._findings.keep(self._key, ours)
        self.choice = standing if standing.kind in self.contenders else ours

    def is_undisturbed(self, seconds: float) -> bool:
        """Whether it has been about as slow before, with no candidate on the GPU."""
        known = self._findings.get(Undisturbed, (self._key, self.choice and self.choice.kind))
        return known is not None and seconds <= _AS_BEFORE * known.seconds

    def keep_undisturbed(self, seconds: float) -> None:
        self._findings.keep((self._key, self.choice and self.choice.kind), Undisturbed(seconds=seconds))

    def settle(self) -> None:
        """Wait until the models are built."""
        self.ask(protocol.Attach(0))

    def ask(self, request: protocol.Request, descriptors: Sequence[int] = ()) -> protocol.Reply:
        optional = isinstance(request, protocol.Time) and request.model and not self.choice
        try:
            self.runner.settle()
            with self._lease.hold(self._lease.turn):
                reply = self.runner.ask(request, _CONTENDER_TIMEOUT if optional else _TIMEOUT, descriptors, self._grant)
            if reply.failure:
                raise Unscorable(reply.failure.message)
        except (RunnerLost, Unscorable) as error:
            self.close()
            raise Unscorable(f"the baseline cannot be timed: {error}") from None
        return reply

    def _grant(self, reply: protocol.Reply) -> None:
        self._lease.switch("none" if reply.needs == "none" else "shared")

    def release(self) -> None:
        self._end_rehearsal()
        if self._runner and self._runner.alive:
            self._runner.signal(signal.SIGCONT)  # A round that failed has left it frozen.
            self.ask(protocol.Attach(0))
            self.ask(protocol.Release())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before, self._in_use = self._in_use, True
        try:
            yield
        finally:
            self._in_use = before

    def make_way(self) -> None:
        if not self._in_use:
            self.close()

    def close(self) -> None:
        self._end_rehearsal()
        if self._runner:
            discard(self._runner)
        self._runner = self._loaded = None
        self._served.clear()
