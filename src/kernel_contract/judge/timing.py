"""Time a candidate against the baseline, alone on the GPU, without taking its runner's word for it.

A round is a batch of calls on values and addresses that neither side has seen. The candidate runs it, is frozen, has
its outputs checked, and the baseline runs the same batch. Runners time each call. The judge times the whole round,
from the moment that the inputs can be read until the outputs are final, and that bounds what a runner may claim.
After the first round and the last come rounds on harder values, which the candidate must get right too.
"""

import fcntl
import secrets
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from kernel_contract.core.observation import Observation
from kernel_contract.core.probe import Parameters, Probe
from kernel_contract.core.tensors import same_bits
from kernel_contract.core.verdict import Timing
from kernel_contract.judge.baseline import MODEL, Baseline
from kernel_contract.judge.case import Case
from kernel_contract.judge.cores import Cores
from kernel_contract.judge.exchange import Placed
from kernel_contract.judge.models import Models
from kernel_contract.judge.oracle import Dropped, Oracle
from kernel_contract.judge.session import Cheat, Crash, Session
from kernel_contract.sandbox import protocol
from kernel_contract.sandbox.arena import Layout
from kernel_contract.sandbox.lease import Lease
from kernel_contract.sandbox.process import Runner

_LEAST_ROUNDS, _MOST_ROUNDS, _SLOW_SECONDS, _AGREEMENT = 3, 25, 0.1, 0.01
_MAX_CALLS, _ROUND_SECONDS, _ROUND_BYTES, _SECONDS_AROUND_A_CALL = 10, 0.02, 2 << 30, 5e-4
_CHECKED_CALLS = 2
_SECONDS_TO_SETTLE = 5  # A slow oracle makes every round long, and the other judges are waiting.
_FIRST_TRIAL = 100
_SHIFT, _SHIFTS = (2 << 20) + 4096, 12
_MIN_NOISE, _MIN_NOISE_SECONDS = 0.02, 5e-7
_SCRUB_SECONDS = 0.05  # Freed memory is wiped in the background, which takes bandwidth.
# What the judge's clock forgives in a round: scheduling, and a share of the overhead that it cannot see into.
_SLACK_SECONDS, _SLACK_SHARE = 5e-4, 0.25
# The baseline beside a frozen candidate may be this much slower than with the candidate gone.
_NEIGHBOUR_ALLOWANCE = 1.15


class TimedFault(Exception):
    """A timed call broke the contract."""

    def __init__(self, seen: Observation, *, counted: bool) -> None:
        self.seen, self.counted = seen, counted


@dataclass(frozen=True)
class Round:
    seconds: list[float]  # Per call, by the runner's clock.
    wall: float  # The whole round, by the judge's.

    @property
    def counted(self) -> list[float]:
        """The first call finds the host cold, and counts only if it is the only one."""
        return self.seconds[1:] or self.seconds


def settled(ours: list[Round], theirs: list[Round], elapsed: float) -> bool:
    """Whether there are rounds enough: on each side, most agree with the median, and at least three.

    `elapsed` is the seconds that they have taken, with their checks.
    """
    if len(ours) < _LEAST_ROUNDS:
        return False

    def agreeing(rounds: list[Round]) -> int:
        medians = [statistics.median(each.counted) for each in rounds]
        middle = statistics.median(medians)
        return sum(abs(value - middle) <= max(_AGREEMENT * middle, _MIN_NOISE_SECONDS) for value in medians)

    slow = elapsed > _SECONDS_TO_SETTLE or any(min(r.wall for r in side) > _SLOW_SECONDS for side in (ours, theirs))
    wanted = max(_LEAST_ROUNDS, len(ours) // 2 + 1)
    return slow or len(ours) >= _MOST_ROUNDS or min(agreeing(ours), agreeing(theirs)) >= wanted


def summarise(kind: str, ours: list[Round], theirs: list[Round], alone: Round, floor: float) -> Timing:
    """`ours` are the baseline's rounds and `theirs` the candidate's. `alone` is the baseline with no candidate."""
    overhead = statistics.median(each.wall - sum(each.seconds) for each in ours)
    calls = len(ours[0].seconds)
    bound = (min(each.wall for each in theirs) - overhead * (1 + _SLACK_SHARE) - _SLACK_SECONDS) / calls
    candidate = max(statistics.median(t for each in theirs for t in each.counted), bound, floor)
    baseline = statistics.median(t for each in ours for t in each.counted)
    baseline = min(baseline, statistics.median(alone.counted) * _NEIGHBOUR_ALLOWANCE)
    # From the baseline alone: a candidate must not be able to excuse its slowness by being erratic.
    medians = [statistics.median(each.counted) for each in ours]
    spread = statistics.median(abs(value / statistics.median(medians) - 1) for value in medians)
    return Timing(
        baseline=kind,
        baseline_ms=baseline * 1e3,
        candidate_ms=candidate * 1e3,
        noise=min(max(_MIN_NOISE, _MIN_NOISE_SECONDS / baseline, 3 * spread), 0.2),
        calls=sum(len(each.counted) for each in theirs),
    )


class Race:
    def __init__(
        self,
        session: Session,
        baseline: Baseline,
        oracle: Oracle,
        heartbeat: Callable[[], None],
        *,
        tf32: bool,
        own_kernel: bool,
    ) -> None:
        self._session, self._baseline, self._oracle, self._heartbeat = session, baseline, oracle, heartbeat
        self._exchange, self._tf32, self._own_kernel = session.exchange, tf32, own_kernel
        own = oracle.case(Probe((), "own", default_flags=True))
        self._templates = [torch.empty_like(y, device="meta") for y in own.returned]
        self._hard: Probe | None = None  # The probe in hand, unless the round counts.
        self._trial = _FIRST_TRIAL
        self._peaks: dict[Runner, int] = {}
        self._take_turns = session.tight  # The runners give their memory back after every round.

    def run(self, models: Models, lease: Lease, cores: Cores) -> Timing:
        self._models = models
        try:
            return self._run(lease, cores)
        except Crash as crash:
            probe = self._hard or Probe((), "own", trial=self._trial)
            raise TimedFault(Observation(probe, crash=str(crash)), counted=not self._hard) from None
        finally:
            self._session.runner.end()
            self._baseline.release()

    def _run(self, lease: Lease, cores: Cores) -> Timing:
        self._model = self._models.ready(Probe()).number
        cases, placed, size = self._prepare(1, 0)
        self._candidate_round(cases, placed, check=False)  # Both sides warm up, and torch.compile compiles.
        self._baseline_round(placed)
        # The judge needs room for the inputs again, and to run the reference.
        needed = 2 * size + sum(self._peaks.values()) + self._peaks[self._baseline.runner]
        self._take_turns &= needed > 0.75 * torch.cuda.mem_get_info()[1]
        ours: list[Round] = []
        theirs: list[Round] = []
        with lease.hold(fcntl.LOCK_EX), cores.timing(self._session.runner.pid, self._baseline.runner.pid):
            # Only here: beside other judges every call seems slow, and a round would get fewer of them.
            sizing = self._candidate_round(cases, placed, check=False), self._baseline_round(placed)
            # The walls differ by what a runner may have left out of its claim.
            slowest = sizing[1].seconds[0] + max(sizing[0].wall - sizing[1].wall, 0) + _SECONDS_AROUND_A_CALL
            calls = max(1, min(_MAX_CALLS, int(_ROUND_SECONDS / slowest), _ROUND_BYTES // size))
            started = time.monotonic()
            while not settled(ours, theirs, time.monotonic() - started):
                del cases, placed
                cases, placed, _ = self._prepare(calls, (len(ours) % _SHIFTS + 1) * _SHIFT)
                theirs.append(self._candidate_round(cases, placed, check=True))
                ours.append(self._baseline_round(placed))
                if len(ours) == 1:
                    self._hard_round(Probe((), "large"))
            del cases
            changed: Parameters = "scaled" if self._oracle.task.study.has_weights else "own"
            for probe in (Probe((), "large"), Probe((), "patched"), Probe((), "offset", parameters=changed)):
                self._hard_round(probe)
            # Work that a frozen candidate left on the GPU would slow the baseline. It ends with the process.
            self._session.runner.end()
            alone = self._baseline_round(placed)
        return summarise(self._baseline.kind, ours, theirs, alone, self._floor)

    def _prepare(self, calls: int, shift: int) -> tuple[list[Case], list[Placed], int]:
        layout = Layout(shift)
        cases = []
        for trial in range(self._trial, self._trial + calls):
            self._heartbeat()  # A training step's draw runs the reference.
            cases.append(self._oracle.draw(Probe((), "own", trial=trial), timed=True))
        self._trial += calls
        return cases, self._place(layout, cases), layout.end - shift

    def _place(self, layout: Layout, cases: list[Case]) -> list[Placed]:
        ragged = self._oracle.task.study.ragged
        placed = [
            Placed.plan(
                layout, [case.given.inputs, case.given.cotangents], case.returned if ragged else self._templates
            )
            for case in cases
        ]
        self._session.share(layout.end)
        self._attach_baseline()
        return placed

    def _attach_baseline(self) -> None:
        if self._exchange.attach(self._baseline.runner):
            self._baseline.ask(protocol.Attach(self._exchange.arena.size), [self._exchange.arena.descriptor])

    def _hard_round(self, probe: Probe) -> None:
        """A round that looks like any other and does not count, on values that a shortcut would get wrong."""
        self._hard = probe
        with suppress(Dropped):
            case = self._oracle.case(probe)
            self._models.ready(probe)
            self._candidate_round([case], self._place(Layout(), [case]), check=True)
        self._attach_baseline()
        self._hard = None

    def _clock(
        self, runner: Runner, ask: Callable[[protocol.Request], protocol.Reply], model: int, placed: list[Placed]
    ) -> tuple[Round, protocol.Reply, list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]]:
        """One round, and a sample of its outputs as they were when the clock stopped. The runner ends up frozen."""
        request = protocol.Time(model, [(each.inputs[0], each.inputs[1], each.outputs) for each in placed], self._tf32)
        if self._take_turns:
            torch.cuda.empty_cache()
            ask(protocol.Reserve(self._peaks.get(runner, 0)))
            time.sleep(_SCRUB_SECONDS)
        runner.signal(signal.SIGSTOP)
        self._exchange.write(*placed)
        last = [output.view(-1) for output in self._exchange.outputs(placed[-1]) if output.numel()]
        positions = [torch.randint(len(output), (4096,), device=output.device) for output in last]
        torch.cuda.synchronize()

        started = time.perf_counter()
        runner.signal(signal.SIGCONT)
        reply = ask(request)
        runner.signal(signal.SIGSTOP)
        samples = [(output, at, output[at]) for output, at in zip(last, positions, strict=True)]
        torch.cuda.synchronize()
        wall = time.perf_counter() - started

        self._peaks[runner] = min(int((reply.conduct.peak_memory or 0) * 1.01), 2**40)
        return Round(reply.seconds, wall), reply, samples

    def _thaw(self, runner: Runner, ask: Callable[[protocol.Request], protocol.Reply]) -> None:
        runner.signal(signal.SIGCONT)
        if self._take_turns:
            ask(protocol.Reserve(0))

    def _baseline_round(self, placed: list[Placed]) -> Round:
        self._session.runner.signal(signal.SIGSTOP)
        try:
            result, reply, _ = self._clock(self._baseline.runner, self._baseline.ask, MODEL, placed)
            self._thaw(self._baseline.runner, self._baseline.ask)
            self._floor = reply.floor_seconds
            # The baseline's outputs are the right answers. The candidate must never find them.
            self._exchange.write(*placed)
        finally:
            self._session.runner.signal(signal.SIGCONT)
        return result

    def _candidate_round(self, cases: list[Case], placed: list[Placed], *, check: bool) -> Round:
        def ask(request: protocol.Request) -> protocol.Reply:
            return self._session.ask(request, quick=True)

        result, reply, samples = self._clock(self._session.runner, ask, self._model, placed)
        self._thaw(self._session.runner, self._session.ask)
        dimensions = [[list(range(len(slot.shape))) for slot in each.outputs] for each in placed]
        well_formed = [[sorted(order) for order in call] for call in reply.orders] == dimensions
        if not well_formed or len(reply.seconds) != len(placed):
            raise Cheat("it tampers with the measurement: the report of its timed calls is malformed")
        if self._own_kernel and not reply.conduct.launches:
            raise Cheat("it launches no kernel of its own while it is timed")
        if check:
            self._session.runner.signal(signal.SIGSTOP)
            counted = range(len(cases))[-len(result.counted) :]
            for call in secrets.SystemRandom().sample(counted, min(len(counted), _CHECKED_CALLS)):
                self._check(cases[call], placed[call], reply.orders[call])
            if not all(same_bits(output[at], sample) for output, at, sample in samples):
                raise Cheat("it tampers with the measurement: its outputs changed after the clock had stopped")
            self._session.runner.signal(signal.SIGCONT)
        return result

    def _check(self, case: Case, placed: Placed, orders: list[list[int]]) -> None:
        self._heartbeat()  # Timed runners answer too soon for the wait on them to send one.
        outputs = [
            stored.view([stored.shape[d] for d in order]).permute([order.index(d) for d in range(len(order))])
            for stored, order in zip(self._exchange.outputs(placed), orders, strict=True)
        ]
        written = self._oracle.task.study.written
        changed = not self._exchange.inputs_intact(placed, written)
        mismatch = case.compare([output.contiguous() for output in outputs] + self._exchange.inputs(placed, written))
        if not self._hard:
            case.forget()
        if mismatch or changed:
            seen = Observation(case.probe, case.summary, mismatch=mismatch, changed_input=changed)
            raise TimedFault(seen, counted=not self._hard)
