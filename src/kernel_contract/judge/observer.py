"""Run a probe on the candidate, and turn what happened into an Observation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kernel_contract.core.observation import Mismatch, Observation
from kernel_contract.core.probe import Probe, Shape
from kernel_contract.core.tensors import digest, dtype_name, held_tensors
from kernel_contract.judge import parameters
from kernel_contract.judge.case import Case
from kernel_contract.judge.oracle import Dropped, Oracle
from kernel_contract.judge.session import Called, Crash, Session

UNMAPPED = "the candidate holds tensors derived from the parameters, so they cannot be randomised"


def structure_fault(called: Called, case: Case) -> Mismatch | None:
    returned = called.reply.returned
    if len(returned) != len(case.expected):
        return Mismatch("structure", f"it returns {len(returned)} tensors instead of {len(case.expected)}")
    for place, (got, want) in enumerate(zip(returned, case.expected, strict=True)):
        if got.shape != list(want.shape):
            return Mismatch("structure", f"output {place} has shape {got.shape} instead of {list(want.shape)}")
    return None


class Observer:
    def __init__(self, session: Session, oracle: Oracle, between_probes: Callable[[], None]) -> None:
        self.seen: dict[Probe, Observation] = {}
        self.tuned_shape: Shape = ()
        self._summary = ""  # Of the inputs in hand, for the report of a crash.
        self._session, self._oracle, self._between_probes = session, oracle, between_probes

    def observe(self, probe: Probe, **options: Any) -> Observation:
        """Gates that ask for the same probe share one run."""
        if probe not in self.seen:
            seen = self._attempt(probe, lambda: self._observe(probe, options))
            if seen.crash and probe.edge is not None and self.experiment(probe, "disable_zero").crash:
                seen = Observation(probe, dropped="it crashes with the candidate's kernels disabled too")
            self.seen[probe] = seen
        return self.seen[probe]

    def experiment(self, probe: Probe, mode: str) -> Observation:
        """A call in a special mode, which no gate sees. Only a plain difference from the reference is looked for."""

        def run() -> Observation:
            model, case, _, _ = self._set_up(probe)
            called = self._session.call(model, case, probe.edge, mode=mode)
            mismatch = structure_fault(called, case)
            if not mismatch and mode.startswith("disable"):
                far = case.far_from(called.outputs)
                mismatch = Mismatch("value", "") if far else case.compare(called.outputs)
            return Observation(probe, case.summary, mismatch=mismatch, conduct=called.reply.conduct)

        return self._attempt(probe, run)

    def _attempt(self, probe: Probe, run: Callable[[], Observation]) -> Observation:
        self._between_probes()
        self._summary = ""
        try:
            try:
                return run()
            except (torch.OutOfMemoryError, MemoryError):
                pass  # Leave the handler first: its traceback holds the tensors.
            self._session.evict()
            self._oracle.forget_cases()
            torch.cuda.empty_cache()
            return run()
        except Dropped as reason:
            return Observation(probe, dropped=str(reason))
        except Crash as crash:
            return Observation(probe, self._summary, crash=str(crash), conduct=crash.conduct)

    def _set_up(self, probe: Probe) -> tuple[int, Case, list[str], list[str]]:
        """The candidate's model, the case, its parameters that need gradients, and its unexplained tensors."""
        if not probe.random_parameters:
            case = self._oracle.case(probe)
            self._summary = case.summary
            return self._session.model(probe), case, [], []
        # A new model, so that anything it caches on its first call comes from the new values.
        model, held = self._session.build(probe, list_tensors=True)
        fresh = self._oracle.fresh_model(probe)
        mapping = parameters.match(fresh, held)
        trained = tuple(name for name in mapping.pairs if probe.backward and fresh.get_parameter(name).requires_grad)
        case = self._oracle.case(probe, mapping.groups, trained)
        self._summary = case.summary
        ours = dict(held_tensors(case.reference.model))
        self._session.assign(model, {theirs: ours[name].flatten() for theirs, name in mapping.sources.items()})
        return model, case, [mapping.pairs[name] for name in trained], mapping.unexplained

    def _observe(self, probe: Probe, options: dict[str, Any]) -> Observation:
        model, case, trained, unexplained = self._set_up(probe)
        task = self._oracle.task
        tune = probe.shape == self.tuned_shape and probe.dtype is None and probe.layout == "contiguous"

        def call(**more: Any) -> Called:
            return self._session.call(
                model, case, probe.edge, parameters=trained, tune=tune, repeatable=probe.repeats > 1, **more
            )

        called = call(**options)
        conduct = called.reply.conduct
        conduct.out_of_bounds |= called.broke_guards
        conduct.aliases_input &= not task.may_alias
        seen = Observation(
            probe, case.summary, changed_input=called.changed_input and not task.may_mutate, conduct=conduct
        )
        if mismatch := structure_fault(called, case):
            return replace(seen, mismatch=mismatch)
        for got, want in zip(called.reply.returned, case.expected, strict=True):
            if got.dtype != dtype_name(want.dtype):
                seen = replace(
                    seen, wrong_dtype=f"it returns {got.dtype} where the reference gives {dtype_name(want.dtype)}"
                )
        if probe.values == "own" and not probe.poison:
            comparable = not seen.wrong_dtype and not conduct.wrong_device
            seen = replace(seen, loose_pass=comparable and case.allclose(called.outputs))
            if probe.trial:
                return seen
        seen = replace(seen, mismatch=case.compare(called.outputs))

        if seen.mismatch and unexplained:
            before = list(map(digest, called.outputs))
            self._session.assign(model, dict.fromkeys(unexplained, torch.tensor(torch.nan, device=task.device)))
            if before != list(map(digest, call().outputs)):  # They are in use, not a decoy.
                return replace(seen, mismatch=None, dropped=UNMAPPED)
        if probe.repeats > 1 and not seen.mismatch:
            first = list(map(digest, called.outputs))
            if any(first != list(map(digest, call(mode="repeat").outputs)) for _ in range(probe.repeats - 1)):
                if not case.reference_repeats():
                    return replace(seen, dropped="the reference does not repeat bit for bit either")
                return replace(seen, unrepeatable=True)
        return seen
