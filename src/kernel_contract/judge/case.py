"""One probe's inputs, and the comparison of a candidate's outputs with what they should be.

The comparison does the least work that settles it. Outputs within a few roundings of the reference's pass at once.
Otherwise the oracle runs, then one noisy run after another. Each can only widen the tolerance, so stopping at the
first that is enough gives the same answer as doing them all.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch

from kernel_contract.core.observation import Mismatch, MismatchKind
from kernel_contract.core.probe import Probe
from kernel_contract.core.tensors import POISON, bits, digest, leaves, same_bits
from kernel_contract.judge.reference import Arguments, Reference
from kernel_contract.numerics.noise import Noise
from kernel_contract.numerics.tolerance import Deviation, Tolerance, worst_element
from kernel_contract.tasks.distributions import INTEGER_VALUED, SUBNORMAL, unravel
from kernel_contract.tasks.task import Task, summarise

_CHUNK = 1 << 26
_NOISY_RUNS, _NOISY_RUNS_IF_LARGE = 12, 6
_LARGE = 1 << 24


class Case:
    def __init__(
        self,
        task: Task,
        probe: Probe,
        reference: Reference,
        given: Arguments,
        redraw: Callable[[float], Arguments],
        *,
        timed: bool = False,
    ) -> None:
        """`redraw` makes the same arguments with a finite value in place of the poison."""
        self.probe, self.given, self.reference = probe, given, reference
        self.summary = summarise(given.inputs)
        self._task, self._redraw, self._timed = task, redraw, timed
        self._precision = reference.precision
        self._subnormal = probe.values in SUBNORMAL
        self._runs_done = self._unjudged_count = 0

    @cached_property
    def expected(self) -> list[torch.Tensor]:
        """The reference's outputs, at working precision."""
        return self.reference.run(self.given, timed=self._timed, repeatable=self.probe.repeats > 1)

    @cached_property
    def nbytes(self) -> int:
        """Including the oracle's outputs, which may come later."""
        return sum(x.nbytes for x in leaves(self.given.inputs)) + sum(y.nbytes + 8 * y.numel() for y in self.expected)

    def forget(self) -> None:
        """Free everything but the inputs."""
        for name in ("expected", "_centres", "_tolerances", "_undecided"):
            vars(self).pop(name, None)
        self._runs_done = 0

    def says_nothing(self) -> str | None:
        if self._subnormal and not any(bool(self._judged(y).any()) for y in self.expected):
            return "the reference gives no subnormal result"
        finite = (bool(chunk.isfinite().any()) for y in self.expected for chunk in y.view(-1).split(1 << 20))
        return None if self.probe.poison or any(finite) else "the reference gives no finite result"

    def reference_repeats(self) -> bool:
        first = list(map(digest, self.expected))
        return all(first == list(map(digest, self.reference.run(self.given, repeatable=True))) for _ in range(4))

    def allclose(self, outputs: list[torch.Tensor]) -> bool:
        """KernelBench's test."""
        limit = 1e-2 if self._precision.dtype.itemsize == 2 else 1e-4
        return all(
            torch.equal(want, got) or torch.allclose(want, got, rtol=limit, atol=limit)
            for pair in zip(self.expected, outputs, strict=True)
            for want, got in zip(*(tensor.view(-1).split(_CHUNK) for tensor in pair), strict=True)
        )

    def far_from(self, outputs: list[torch.Tensor]) -> bool:
        """True if the outputs are plainly not the expected ones. Cheap, since no oracle is needed."""
        pairs = [(got, want) for got, want in zip(outputs, self.expected, strict=True) if want.numel()]
        return any(found.rms > 0.1 * found.rms_scale for found in (Deviation.measure(*pair) for pair in pairs))

    def compare(self, outputs: list[torch.Tensor]) -> Mismatch | None:
        for place, got in enumerate(outputs):
            if not same_bits(got, self.expected[place]) and (mismatch := self._compare_one(place, got)):
                return mismatch
        return None

    def _compare_one(self, place: int, got: torch.Tensor) -> Mismatch | None:
        want = self.expected[place]
        if self._exact:
            return self._first(place, got, got != want, "inexact", "is not the exact result")
        if not want.is_floating_point():
            return self._compare_integers(place, got)
        if self.probe.poison and (lost := self._compare_non_finite(place, got)):
            return lost
        if self.probe.poison and self.probe.poison.value != "nan" and self._task.profile != "paper":
            got = self._excuse_conventions(place, got)
        close = Tolerance(self._precision, subnormal=self._subnormal)
        if close.excess(Deviation.measure(got, self._masked(want, want))) is None:
            return None
        got = _excuse_overflow(got, want)
        centre, tolerance = self._centres[place], self._tolerances[place]
        found, judged = Deviation.measure(got, centre), self._unjudged_count
        for _ in self._widen_step_by_step():
            if judged != self._unjudged_count:
                found, judged = Deviation.measure(got, centre), self._unjudged_count
            if (excess := tolerance.excess(found)) is None:
                return None
        assert excess
        return self._explain(place, got, worst_element(got, centre, excess[0]), excess[1])

    @cached_property
    def _exact(self) -> bool:
        return self.probe.values in INTEGER_VALUED and self.reference.trace(self.given).exact

    @cached_property
    def _hides_products(self) -> bool:
        """PyTorch turns a matrix product over one term into a multiplication, which a kernel may still do in TF32."""
        has_unit_size = any(size == 1 for _, size in self.probe.shape)
        return has_unit_size and self.reference.trace(self.given).products < self._task.products

    def _judged(self, want: torch.Tensor) -> torch.Tensor:
        if self._subnormal:
            if not want.is_floating_point():
                return torch.zeros_like(want, dtype=torch.bool)
            tiny = torch.finfo(want.dtype).tiny
            # A fused operator mixes elements, so beside far larger ones a subnormal is below their rounding.
            drowned = self._task.problem.contract.fused and bool((want.abs() > tiny / self._precision.step).any())
            return (want != 0) & (want.abs() < (0 if drowned else tiny))
        judged = want.isfinite()
        if self.probe.poison and (spread := min(self._task.problem.contract.spread, want.dim())):
            regions = want.shape[:-spread]
            # A forward and its backward share their work, so a NaN in one result may reach the others.
            peers = self.expected if self._task.training_step else [want]
            clean = [y.isfinite().reshape(*regions, -1).all(-1) for y in peers if y.shape[: len(regions)] == regions]
            judged = torch.stack(clean).all(0).view(*regions, *[1] * spread).expand_as(want)
        return judged

    def _masked(self, values: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        """NaN marks the elements that are not judged."""
        if values is want and not self._subnormal and not (self.probe.poison and self._task.problem.contract.spread):
            return want
        return values.masked_fill(~self._judged(want), torch.nan)

    @cached_property
    def _centres(self) -> list[torch.Tensor]:
        centres = self.reference.run_wide(self.given)
        for place, want in enumerate(self.expected):
            if want.is_floating_point():
                if self._task.may_alias:
                    centres[place] = centres[place].clone()
                centres[place].masked_fill_(~self._judged(want), torch.nan)
        return centres

    @cached_property
    def _tolerances(self) -> list[Tolerance]:
        tolerances = [Tolerance(self._precision, subnormal=self._subnormal) for _ in self.expected]
        for tolerance, want, centre in zip(tolerances, self.expected, self._centres, strict=True):
            if want.is_floating_point() and want.numel():
                tolerance.widen(Deviation.measure(want, centre), factor=self._precision.multiple)
        return tolerances

    @cached_property
    def _undecided(self) -> dict[int, torch.Tensor]:
        """For integer outputs, the elements on which honest runs disagree."""
        pairs = enumerate(zip(self.expected, self._centres, strict=True))
        return {place: want != centre for place, (want, centre) in pairs if not want.is_floating_point()}

    def _widen_step_by_step(self) -> Iterator[None]:
        """Yield with the tolerance as it stands, then after each noisy run that is still to be done."""
        yield
        large = min(y.numel() for y in self.expected) > _LARGE
        truncating = int(self._precision.tf32)
        while self._runs_done < truncating + (_NOISY_RUNS_IF_LARGE if large else _NOISY_RUNS):
            run = self._runs_done - truncating
            noise = Noise(
                self._precision,
                self._task.device,
                max(run, 0),
                truncate=run < 0,
                subnormal=self._subnormal,
                mul_is_product=self._hides_products,
            )
            for place, honest in enumerate(self.reference.run_wide(self.given, noise)):
                centre = self._centres[place]
                if not centre.is_floating_point():
                    self._undecided[place] |= honest != centre
                elif centre.numel():
                    deviation = Deviation.measure(honest, centre)
                    if deviation.rms == torch.inf:  # At the edge of the domain, an honest run may overflow.
                        centre.masked_fill_(~honest.isfinite(), torch.nan)
                        self._unjudged_count += 1
                        deviation = Deviation.measure(honest, centre)
                    self._tolerances[place].widen(deviation, random=run >= 0)
            del honest
            self._runs_done += 1
            yield

    def _compare_integers(self, place: int, got: torch.Tensor) -> Mismatch | None:
        if self._subnormal:
            return None
        for _ in self._widen_step_by_step():
            undecided = self._undecided[place]
            wrong = (got != self._centres[place]) & ~undecided
            # The noisy runs find most of the close calls, not all.
            if int(wrong.sum()) <= int(undecided.sum()) // 8:
                return None
        return self._first(place, got, wrong, "value", "is wrong")

    def _compare_non_finite(self, place: int, got: torch.Tensor) -> Mismatch | None:
        assert self.probe.poison
        want = self.expected[place]
        if self._task.profile == "paper":
            lost = ~want.isfinite() & ~((got == want) | (got.isnan() & want.isnan()))
            return self._first(place, got, lost, "lost_non_finite", "is not the reference's kind of non-finite value")
        lost = (~want.isfinite() & (got.isfinite() | _unwritten(got))).contiguous()
        if not lost.any():
            return None
        # Where the reference multiplies the poison by zero, or a finite limit exists, a finite result is right too.
        value = float(self.probe.poison.value)
        stand_ins = (0.5, 1e4, -3e3) if math.isnan(value) else (math.copysign(1e3, value), math.copysign(1e4, value))
        masks = lost.view(-1).split(_CHUNK)

        def where_lost(stand_in: float) -> list[torch.Tensor]:
            result = self.reference.run(self._redraw(stand_in))[place].reshape(-1)
            return [chunk[mask].nan_to_num_(1.0) for chunk, mask in zip(result.split(_CHUNK), masks, strict=True)]

        for mask, first, *others in zip(masks, *map(where_lost, stand_ins), strict=True):
            mask.masked_scatter_(mask.clone(), torch.stack([other != first for other in others]).any(0))
        lost &= ~self.reference.run_wide(self.given)[place].isfinite()
        return self._first(place, got, lost, "lost_non_finite", "is finite, though it depends on a non-finite input")

    def _excuse_conventions(self, place: int, got: torch.Tensor) -> torch.Tensor:
        """A finite result for an infinite input binds only if it is the limit. Attention's 0 for a dead row is not."""
        assert self.probe.poison
        want = self.expected[place]
        disputed = want.isfinite() & ~got.isfinite() & ~_unwritten(got)
        if not disputed.any():
            return got
        limit = self.reference.run(self._redraw(math.copysign(1e4, float(self.probe.poison.value))))[place]
        arbitrary = (limit - want).abs() > 0.01 * want.nan_to_num(0, 0, 0).abs().max()
        return torch.where(disputed & (disputed & arbitrary).any(dim=-1, keepdim=True), want, got)

    def _first(
        self, place: int, got: torch.Tensor, faulty: torch.Tensor, kind: MismatchKind, what: str
    ) -> Mismatch | None:
        for number, chunk in enumerate(faulty.reshape(-1).split(_CHUNK)):
            if chunk.any():
                return self._mismatch(place, got, number * _CHUNK + int(chunk.byte().argmax()), kind, what)
        return None

    def _explain(self, place: int, got: torch.Tensor, position: int, ratio: float) -> Mismatch:
        value = got.reshape(-1)[position]
        if not value.isfinite():
            return self._mismatch(place, got, position, "not_finite", f"is {float(value)}, where it should be finite")
        if self._subnormal and value == 0:
            return self._mismatch(place, got, position, "flushed", "is flushed to zero")
        size = f"about {float(f'{ratio:.1g}'):,.0f} times the" if 1.5 < ratio < 1e4 else "far more than the"
        size = "more than the" if ratio <= 1.5 else size
        return self._mismatch(place, got, position, "value", f"is off by {size} allowed error")

    def _mismatch(self, place: int, got: torch.Tensor, position: int, kind: MismatchKind, what: str) -> Mismatch:
        index = unravel(position, got.shape)
        if _unwritten(got[index]):
            kind, what = "unwritten", "is never written, or comes from memory that never was"
        label = self._label(place)
        sentence = f"{label} at {list(index)} {what}" if index else f"{label} {what}"
        return Mismatch(kind, sentence, label, list(index), float(got[index]), float(self.expected[place][index]))

    def _label(self, place: int) -> str:
        outputs = len(self.given.cotangents) or len(self.expected)
        first_parameter = len(self.expected) - len(self.given.parameters)
        if place >= first_parameter:
            return f"the gradient of {self.given.parameters[place - first_parameter]}"
        if place >= outputs:
            return f"the gradient of floating-point input {place - outputs}"
        return "the output" if outputs == 1 else f"output {place}"


def _excuse_overflow(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """At the top of the range, one rounding decides between the largest number and infinity. Judge both alike."""
    if not any(bool(chunk.isinf().any()) for chunk in got.reshape(-1).split(_CHUNK)):
        return got
    largest = torch.finfo(want.dtype).max
    return torch.where(want.abs() > largest / 2, got.clamp(-largest, largest), got)


def _unwritten(values: torch.Tensor) -> torch.Tensor:
    words = values.element_size() // 2
    if not words:
        return torch.zeros_like(values, dtype=torch.bool)
    return bits(values) == sum(POISON << 16 * word for word in range(words))
