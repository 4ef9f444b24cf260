"""What a judge keeps for timing, and one candidate's use of it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from kernel_contract.core.clock import clock
from kernel_contract.core.probe import Probe, Shape
from kernel_contract.core.settings import Settings
from kernel_contract.core.verdict import GATE_TITLES
from kernel_contract.judge import precompiler
from kernel_contract.judge.baseline import Baseline
from kernel_contract.judge.cores import Cores
from kernel_contract.judge.demand import least_demand
from kernel_contract.judge.findings import Findings
from kernel_contract.judge.light import Floor, Rates, measure_rates
from kernel_contract.judge.models import Models
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.session import Session
from kernel_contract.judge.supply import Runners
from kernel_contract.judge.timing import Race, Raced
from kernel_contract.scheduler.lease import Lease
from kernel_contract.tasks import library

_BASELINE_COMPILERS = 2


@dataclass
class Track:
    runners: Runners
    lease: Lease
    cores: Cores
    findings: Findings
    settings: Settings
    heartbeat: Callable[[], None]

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline(self.runners, self.lease, self.settings, self.findings)

    def rates(self, device: torch.device) -> Rates:
        if known := self.findings.get(Rates, None):
            return known
        with self.lease.hold("alone"):
            return self.findings.get(Rates, None) or self.findings.keep(None, measure_rates(device))

    def floor(self, oracle: Oracle, shape: Shape) -> Floor:
        task = oracle.task
        if known := self.findings.get(Floor, key := (task.problem.digest, task.training_step, *shape)):
            return known
        rates = self.rates(task.device)
        return self.findings.keep(key, Floor.of(least_demand(oracle, shape), rates, task.inputs.dtype))


@dataclass(frozen=True)
class Timer:
    track: Track
    session: Session
    oracle: Oracle
    own_kernel: bool = True
    gates: Collection[str] = tuple(GATE_TITLES)
    frugal: bool = False  # After a lack of memory.

    def prepare(self, shape: Shape = ()) -> None:
        """Start loading the baseline. It returns at once."""
        self.track.baseline.prepare(self.oracle.task, self.oracle.build_seed, shape)

    def rehearse(self) -> None:
        """After `prepare`, when there is other work to do before the race."""
        request = partial(precompiler.request, self.oracle, library.ENTRY, [Probe()], {}, _BASELINE_COMPILERS)
        self.track.baseline.rehearse(request)

    def race(self, models: Models, shape: Shape = ()) -> Raced:
        with self.track.baseline.in_use():
            return self._race(models, shape)

    def settle(self, shape: Shape = ()) -> None:
        """Wait until the baseline is loaded."""
        track = self.track
        with track.baseline.in_use(), track.lease.hold("none"), clock("starting and ending runners"):
            track.runners.settle()
            self.prepare(shape)  # It may have made way.
            track.baseline.settle()

    def _race(self, models: Models, shape: Shape) -> Raced:
        track, tf32 = self.track, self.track.settings.tf32
        self.settle(shape)
        race = Race(
            self.session,
            track.baseline,
            self.oracle,
            track.heartbeat,
            shape,
            tf32=tf32,
            own_kernel=self.own_kernel,
            gates=self.gates,
            frugal=self.frugal or not track.lease.shared,
        )
        with clock("timing"):
            return race.run(models, track.lease, track.cores, partial(track.floor, self.oracle, shape))
