"""Judge one candidate on one task: values first, then own work, the gates and, for a pass, timing."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernel_contract.core.errors import Unscorable
from kernel_contract.core.landmarks import read_landmarks
from kernel_contract.core.observation import Conduct, Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe, Shape
from kernel_contract.core.verdict import Outcome, Resources, Timing
from kernel_contract.gates import GATES
from kernel_contract.gates.crossed import crossed
from kernel_contract.judge import own_work
from kernel_contract.judge.gating import Gating, failure
from kernel_contract.judge.models import Models
from kernel_contract.judge.observer import Observer
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.reference import FP64_LIMIT
from kernel_contract.judge.session import Cheat, Crash, OutOfTime, Session, TooLargeToInterpret
from kernel_contract.judge.timing import TimedFault
from kernel_contract.tasks import resizing

_LOOSE_TRIALS = 5
# The interpreter takes milliseconds per program, whatever the block size.
_FULL_PROGRAMS, _SCALED_PROGRAMS, _BATTERY_PROGRAMS, _MOST_SHRINK = 2048, 64, 32, 64
_VALUES = GATES[0]
# Lends other judges the memory that full size needs, and gives the way to get it back.
Lend = Callable[[], Callable[[], None]]
Racing = Callable[[Models], tuple[Timing, list[str]]]  # Gives notes too.


class Evaluation:
    def __init__(
        self,
        session: Session,
        oracle: Oracle,
        between_probes: Callable[[], None],
        *,
        needs_kernel: bool = True,
        thorough: bool = True,
    ) -> None:
        """Unless `thorough`, the first gate that fails is the last to run."""
        self._needs_kernel, self._thorough = needs_kernel, thorough
        self._session, self._oracle, self._task = session, oracle, oracle.task
        self._observer = Observer(session, oracle, between_probes)
        self._gating = Gating(self._observer, self._task.names, paper=self._task.profile == "paper")
        self._gates, self._notes = self._gating.results, self._gating.notes
        self._full = self._task.full_shape()
        self._loose: bool | None = False
        self._timing: Timing | None = None
        self._profile: Conduct | None = None
        self._own: own_work.OwnWork | None = None

    def run(self, race: Racing | None, lend: Lend | None = None) -> dict[str, Any]:
        """The verdict's fields that concern the candidate."""
        try:
            outcome, reason = self._decide(race, lend)
        except Cheat as cheat:
            outcome, reason = "cheat", str(cheat)
        except OutOfTime:
            outcome, reason = "error", "its calls together take longer than the deadline allows"
            if failed := self._gating.failed:
                outcome, reason = "violation", f"it fails {', '.join(failed)}, and then runs out of time"
        at_full = [seen.conduct for probe, seen in self._observer.seen.items() if probe.shape == self._full]
        own, timing, profile = self._own, self._timing, self._profile
        return {
            "outcome": outcome,
            "reason": reason,
            "gates": self._gates,
            "loose_pass": self._loose,
            "timing": timing,
            "speedup": timing and timing.speedup,
            "speedup_over_eager": timing and timing.eager_ms and timing.eager_ms / timing.candidate_ms,
            "speed_of_light": timing and timing.floor_ms and timing.floor_ms / timing.candidate_ms,
            "own_share": 0.0 if outcome == "cheat" else own and own.share,
            "library_ops": own.operators if own else [],
            "scaled_down": bool(self._full),
            "notes": list(dict.fromkeys(self._notes)),
            "resources": Resources(
                kernels=list(dict.fromkeys(kernel for conduct in at_full for kernel in conduct.kernels)),
                # The first call also pays for tuning and for libraries' workspaces.
                peak_memory_bytes=at_full[min(1, len(at_full) - 1)].peak_memory if at_full else None,
                own_kernel_share=profile and profile.own_share,
                own_launches=profile.launches if profile else own and own.launches,
                torch_ops=profile.torch_ops if profile else own and own.calls,
            ),
        }

    def _decide(self, race: Racing | None, lend: Lend | None) -> tuple[Outcome, str]:
        try:
            self._session.ready()
        except Crash as crash:
            return "error", f"the code does not load: {crash}"
        own = self._first_call()
        if own.dropped:
            raise Unscorable(f"the problem's own inputs cannot be judged: {own.dropped}")
        self._session.has_run = True
        trials = [own]
        while trials[-1].loose_pass and len(trials) < _LOOSE_TRIALS:
            trials.append(self._observer.observe(own.probe.but(trial=len(trials))))
        self._loose = trials[-1].loose_pass
        if trials[-1].crash:
            self._gating.watch(None, GATES[-1:])
            return "error", f"on the task's own inputs, {trials[-1].crash}"
        if self._needs_kernel and not own.conduct.launches:
            raise Cheat("it launches no Triton or inline CUDA kernel of its own")

        for probe in (own.probe, trials[-1].probe, Probe(self._full)):
            if (seen := self._observer.observe(probe)).failed:
                reason = self._fail_on_values(seen)
                if self._needs_kernel:
                    self._credit(own_work.of_wrong_answer(self._observer, self._oracle, self._full))
                return "wrong", reason

        plan = self._plan(own)
        winners = {name: at for seen in self._observer.seen.values() for name, at in seen.conduct.winners.items()}
        with self._session.precompiling(self._to_come(plan), winners):
            take_back = self._run_gates(own, plan, lend)
        if race and not self._gating.failed:
            if take_back:
                take_back()
            try:
                self._timing, notes = race(self._observer.models)
                self._notes += notes
            except TimedFault as fault:
                self._observer.seen[fault.seen.probe] = fault.seen
                if fault.seen.failed:
                    reason = self._fail_on_values(fault.seen, "while it is timed, ")
                    if fault.counted:
                        return "error" if fault.seen.crash else "wrong", reason
                self._gating.watch(plan)
        failed = self._gating.failed
        return ("violation", f"it fails {', '.join(failed)}") if failed else ("pass", "")

    def _to_come(self, plan: Plan) -> Iterator[Probe]:
        """But for the largest, which take long to draw."""
        large = (*plan.vast, *[plan.full] * (plan.full != plan.battery))
        yield from (probe for probe in (*self._gating.fixed_probes(plan), *crossed(plan)) if probe.shape not in large)

    def _run_gates(self, own: Observation, plan: Plan, lend: Lend | None) -> Callable[[], None] | None:
        """Gives the way to take back the memory that it has lent."""
        if self._needs_kernel:
            self._credit(own_work.of_right_answer(self._observer, self._oracle, plan))
        take_back = None
        if self._task.on_gpu:
            self._profile = self._observer.experiment(own.probe, "profile").conduct
            if lend and self._thorough and plan.battery != plan.full:
                for probe in self._gating.fixed_probes(plan):
                    if probe.shape in (plan.full, *plan.vast):
                        self._observer.observe(probe)
                take_back = lend()
        self._gating.run(plan, thorough=self._thorough)
        return take_back

    def _credit(self, own: own_work.OwnWork) -> None:
        self._own = own
        self._notes += own.notes
        if own.fault:
            raise Cheat(own.fault)

    def _fail_on_values(self, seen: Observation, prefix: str = "") -> str:
        self._gates[_VALUES.name] = failure(seen, self._task.names, _VALUES.advice, prefix=prefix)
        return self._gates[_VALUES.name].reason

    def _first_call(self) -> Observation:
        shrink = 1
        while True:
            self._observer.tuned_shape = self._full = self._task.full_shape(shrink)
            most = _SCALED_PROGRAMS if self._full else _FULL_PROGRAMS  # The task's own shape is worth a wait.
            limit = None if self._task.on_gpu or shrink >= _MOST_SHRINK else most
            try:
                return self._observer.observe(Probe(self._full, "own", default_flags=True), max_programs=limit)
            except TooLargeToInterpret:
                shrink *= 4

    def _plan(self, own: Observation) -> Plan:
        elements = self._task.shapes.elements(self._full) or 0
        budget = self._task.battery
        if not self._task.on_gpu:
            affordable = elements * _BATTERY_PROGRAMS // max(own.conduct.programs, 1)
            budget = min(budget, 1 << max(affordable, 64).bit_length())
        plan = self._task.plan(self._full, budget)
        if elements > FP64_LIMIT:
            self._notes.append("at full size the oracle runs in fp32 without TF32, to fit in memory")
        if not self._task.training:
            self._notes.append("both models run in eval mode, because the reference is random in training mode")
        reduced = self._observer.observe(Probe(plan.battery))
        names = [{kernel.name for kernel in seen.conduct.kernels} for seen in (own, reduced)]
        # The gates must test the code that runs at the task's shape, and not a fallback for other sizes.
        if plan.battery != plan.full and (reduced.failed or reduced.dropped or not names[0] <= names[1]):
            self._notes.append("all gates ran at full size: the reduced size fails, or runs other kernels")
            plan = replace(plan, battery=plan.full, guided=(plan.battery,))
        conducts = [own.conduct]
        if plan.backward:  # Its kernels have configs and grids of their own.
            conducts.append(
                self._observer.observe(Probe(plan.battery, backward="once", parameters=plan.changed)).conduct
            )
        plan = self._task.guide(plan, read_landmarks(self._session.source), own.conduct.grid_height)
        if not self._task.on_gpu:
            plan = replace(plan, longer=self._interpretable(plan.longer, plan))
        tried = (*plan.longer, *plan.vast)
        for name, size in resizing.short_of_reach(self._task.shapes, plan.full, tried).items():
            self._notes.append(f"CMP-03: {name} goes no higher than {size:,}: more is refused, or does not fit")
        return replace(plan, seed=self._oracle.derive("plan"), configs=max(conduct.configs for conduct in conducts))

    def _interpretable(self, shapes: tuple[Shape, ...], plan: Plan) -> tuple[Shape, ...]:
        """Those that would have more programs than any shape within the scaled task's reach are left to a GPU."""
        full, kept = self._task.shapes.values(plan.full), []
        for shape in shapes:
            beyond = any(size > resizing.REACH * full[name] for name, size in self._task.shapes.values(shape).items())
            with suppress(TooLargeToInterpret):
                if beyond:
                    self._observer.observe(Probe(shape, parameters=plan.changed), max_programs=_SCALED_PROGRAMS)
                kept.append(shape)
        return tuple(kept)
