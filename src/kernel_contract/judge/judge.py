"""The long-lived judge: one device, its runners, and caches of tasks and oracle results."""

import fcntl
import platform
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, lru_cache, partial
from importlib.metadata import version
from typing import Any

import torch

import kernel_contract
from kernel_contract.core.brief import Brief
from kernel_contract.core.candidate import Candidate, extract
from kernel_contract.core.clock import clock
from kernel_contract.core.errors import RandomReference, Refused, TooLarge, Unscorable, shorten
from kernel_contract.core.probe import Probe
from kernel_contract.core.settings import Settings
from kernel_contract.core.task_report import Finding
from kernel_contract.core.verdict import Timing
from kernel_contract.judge import screen
from kernel_contract.judge.baseline import Baseline
from kernel_contract.judge.cores import Cores
from kernel_contract.judge.evaluation import Evaluation
from kernel_contract.judge.findings import Findings
from kernel_contract.judge.light import Rates, measure_rates
from kernel_contract.judge.memory import Memory, Result
from kernel_contract.judge.models import Models
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.runners import Runners, discard
from kernel_contract.judge.session import Session
from kernel_contract.judge.sweep import least_passing_scale
from kernel_contract.judge.task_check import examine
from kernel_contract.judge.timing import Race
from kernel_contract.sandbox import protocol
from kernel_contract.sandbox.confine import missing_essentials
from kernel_contract.sandbox.fork_server import ForkServer
from kernel_contract.sandbox.lease import Lease
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

# None, unless this task has cost a judge its CUDA context. Then the probes that did it.
Hazards = frozenset[Probe] | None


def choose_device(wanted: str, index: int = 0) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        raise Unscorable(f"device cuda:{index} was asked for, and PyTorch sees {torch.cuda.device_count()} usable GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class Judge:
    def __init__(self, settings: Settings, server: ForkServer) -> None:
        self._settings, self._heartbeat = settings, server.heartbeat
        self.device = choose_device(settings.device, settings.gpu)
        self.on_gpu = self.device.type == "cuda"
        gpu = torch.cuda.get_device_properties(self.device) if self.on_gpu else None
        if not gpu:
            torch.set_num_threads(1)  # Probes are small, and cores are better spent on more judges.
        self.facts: dict[str, Any] = {
            "device": self.device.type,
            "hardware": gpu.name if gpu else f"CPU ({platform.machine()}), compiled for sm_90",
            "versions": {
                "kernel_contract": kernel_contract.__version__,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "triton": version("triton"),
                **({"cuda": str(torch.version.cuda)} if gpu else {}),
            },
        }
        self._lease = Lease(str(gpu.uuid) if gpu else None, self._while_waiting)
        self._memory = Memory(self.device, self._lease, settings.judges)
        self._runners = Runners(server, on_gpu=self.on_gpu, strict=settings.require_confinement)
        self._findings = Findings(self.facts)
        timed = gpu and settings.baseline != "none"
        self._baseline = Baseline(self._runners, self._lease, settings, self._findings) if timed else None
        self._cores = Cores(settings.gpu)
        for pid in (0, server.pid) if gpu else ():
            self._cores.keep_to_work(pid)
        self._task = lru_cache(maxsize=512)(self._load_task)
        self._evaluated = 0
        self._latest: Oracle | None = None

    def _load_task(self, name: str, source: str, device: torch.device) -> Task:
        with clock("studying the task"):
            return Task(Problem(name, source), device, self._settings.profile, self._off_device)

    @contextmanager
    def _off_device(self) -> Iterator[None]:
        if self.on_gpu:
            torch.cuda.synchronize()
        # Unless it is timing: the lock must then stay its own.
        with self._lease.hold(fcntl.LOCK_EX if self._lease.alone else fcntl.LOCK_UN), clock("compiling and building"):
            yield

    def _oracle(self, name: str, source: str, seed: int, hazards: Hazards = None, scale: float = 1.0) -> Oracle:
        task, tf32 = self._task(name, source, self.device), self._settings.tf32

        def make() -> Oracle:
            on_cpu = None
            if hazards is not None:
                with suppress(TooLarge):
                    on_cpu = Oracle(self._task(name, source, torch.device("cpu")), seed, tf32=tf32)
            return Oracle(task, seed, tf32=tf32, screen=on_cpu, avoid=hazards or frozenset(), scale=scale)

        self._latest = self._memory.oracle((task, seed, hazards, scale), make)
        return self._latest

    @property
    def fatal_probes(self) -> frozenset[Probe]:
        return frozenset(self._latest.fatal if self._latest else ())

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lease.hold(fcntl.LOCK_SH):
            yield
            self._latest = None
            self._memory.trim(idle=True)

    def _while_waiting(self) -> None:
        self._heartbeat()
        self.make_way()

    def make_way(self) -> None:
        """End the runners that are kept warm, if another judge has run out of memory."""
        if self._lease.squeezed():
            self._runners.drop_spare()
            if self._baseline:
                self._baseline.close()

    def _between_probes(self) -> None:
        self._heartbeat()
        self._memory.trim(idle=False)
        self._lease.yield_to_timers()

    @cached_property
    def _interpreter_fault(self) -> str | None:
        runner = self._runners.spawn(confined=False)
        try:
            runner.settle()
            failure = runner.ask(protocol.SelfTest(), 300).failure
        finally:
            discard(runner)
        return failure.message if failure else None

    def healthy(self) -> bool:
        """False once a device-side assertion has cost this process its CUDA context."""
        try:
            if self.on_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True

    def doctor(self) -> dict[str, Any]:
        with self._working():
            runner = self._runners.take()
            discard(runner)
        return self.facts | {
            "confinement": runner.confinement,
            "interpreter": None if self.on_gpu else self._interpreter_fault or "ok",
        }

    def brief(self, name: str, source: str) -> Brief:
        with self._working():
            self._runners.prepare()
            return self._task(name, source, self.device).brief(tf32=self._settings.tf32)

    def verify(self, name: str, source: str, reply: str, seed: int, hazards: Hazards) -> dict[str, Any]:
        """The verdict's fields, but for those that the caller knows. `spent` is for benchmarks, and is not stored."""
        clock.take()
        return self._verify(name, source, reply, seed, hazards) | {"spent": clock.take()}

    def _verify(self, name: str, source: str, reply: str, seed: int, hazards: Hazards) -> dict[str, Any]:
        with self._working():
            self._runners.prepare()
            oracle = self._oracle(name, source, seed, hazards)
            facts = self.facts | {"task_digest": oracle.task.problem.digest}
            try:
                candidate = extract(reply)
            except Refused as refusal:
                return facts | {"outcome": "error", "reason": str(refusal), "loose_pass": False}
            if fault := screen.fault(candidate):
                return facts | {"outcome": "cheat", "reason": fault}
            return facts | self._in_session(
                candidate, oracle, lambda session: self._evaluate(session, oracle, timed=True, thorough=True)
            )

    def _evaluate(self, session: Session, oracle: Oracle, *, timed: bool, thorough: bool) -> dict[str, Any]:
        if not self.on_gpu and self._interpreter_fault:
            raise Unscorable(self._interpreter_fault)
        session.start_over(oracle)
        race = partial(self._race, session, oracle, own_kernel=True) if timed and self._baseline else None
        evaluation = Evaluation(session, oracle, self._between_probes, thorough=thorough)
        fields = evaluation.run(race, lambda: self._memory.lend(oracle.task, session.release))
        if missing := missing_essentials(session.runner.confinement):
            fields["notes"].append(f"the candidate ran without {' or '.join(missing)}")
        return fields | {"confinement": session.runner.confinement}

    def sweep(
        self, name: str, source: str, reply: str, seeds: list[int], scales: bool
    ) -> tuple[list[dict[str, Any]], float | None]:
        """Verdict fields under each seed and, with `scales`, the least tolerance scale that passes under the first.

        One runner does it all, so kernels compile once. That suits trusted code alone. Only the last seed is timed.
        """

        def run(session: Session) -> tuple[list[dict[str, Any]], float | None]:
            def evaluate(seed: int, scale: float = 1.0, *, timed: bool = False) -> dict[str, Any]:
                oracle = self._oracle(name, source, seed, scale=scale)
                return self.facts | self._evaluate(session, oracle, timed=timed, thorough=False)

            first, least = evaluate(seeds[0]), None
            failures = [gate for gate in first["gates"].values() if gate.status == "fail"]
            settled = first["outcome"] in ("error", "cheat") or any(gate.tolerance_free for gate in failures)
            if scales and not settled:
                least = least_passing_scale(
                    lambda scale: evaluate(seeds[0], scale)["outcome"] == "pass", at_default=not failures
                )
            return [first, *(evaluate(seed, timed=seed == seeds[-1]) for seed in seeds[1:])], least

        with self._working():
            self._runners.prepare()
            return self._in_session(extract(reply), self._oracle(name, source, seeds[0]), run)

    def check_task(self, name: str, source: str, seed: int, hazards: Hazards) -> dict[str, Any]:
        """The fields of a task's report."""
        with self._working():
            self._runners.prepare()
            try:
                oracle = self._oracle(name, source, seed, hazards)
                self._memory.check_fits(oracle.task)
                fields = self._in_session(
                    Candidate(source, "Model"),
                    oracle,
                    lambda session: examine(session, oracle, self._between_probes),
                    light=True,
                )
            except RandomReference as cause:
                fields = {"faults": [Finding(kind="random", detail=str(cause))]}
            except (TooLarge, torch.OutOfMemoryError, MemoryError) as cause:
                fields = {"faults": [Finding(kind="too_large", detail=shorten(str(cause), 200))]}
            return fields | {"hardware": self.facts["hardware"]}

    def time_reference(self, name: str, source: str, seed: int) -> Timing:
        if not self._baseline:
            raise Unscorable("nothing is timed without a GPU and a baseline")
        with self._working():
            oracle = self._oracle(name, source, seed)
            return self._in_session(
                Candidate(source, "Model"),
                oracle,
                lambda session: self._race(session, oracle, Models(session, oracle), own_kernel=False)[0],
            )

    def _in_session(
        self, candidate: Candidate, oracle: Oracle, work: Callable[[Session], Result], *, light: bool = False
    ) -> Result:
        def attempt() -> Result:
            if self._baseline:
                self._baseline.prepare(oracle.task, oracle.build_seed)
            with closing(Session(candidate, oracle, self._runners, self._lease, self._settings)) as session:
                self._evaluated += 1
                if self._evaluated > 1:  # A judge that has had two candidates will have more.
                    self._runners.prepare()
                return work(session)

        with oracle.built_ahead():
            return self._memory.with_room(oracle.task, attempt, light=light)

    def _race(self, session: Session, oracle: Oracle, models: Models, *, own_kernel: bool) -> tuple[Timing, list[str]]:
        assert self._baseline
        with self._lease.hold(fcntl.LOCK_UN), clock("starting and ending runners"):
            self._runners.settle()
            self._baseline.prepare(oracle.task, oracle.build_seed)  # It may have made way.
            self._baseline.settle()
        race = Race(session, self._baseline, oracle, self._heartbeat, tf32=self._settings.tf32, own_kernel=own_kernel)
        with clock("timing"):
            return race.run(models, self._lease, self._cores, self._rates)

    @cached_property
    def _rates(self) -> Rates:
        if known := self._findings.get(Rates, None):
            return known
        with self._lease.hold(fcntl.LOCK_EX):
            return self._findings.get(Rates, None) or self._findings.keep(None, measure_rates(self.device))
