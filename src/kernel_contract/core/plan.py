"""All that a gate knows about a task and a candidate, and so chooses its probes from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from kernel_contract.core.probe import Layout, Layouts, Parameters, Probe, Scalars, Shape
from kernel_contract.core.verdict import Profile

_MAX_EDGES = 8


@dataclass(frozen=True)
class Traits:
    """What the reference was seen to do."""

    reduces: bool  # It sums.
    selects: bool  # It takes a maximum or minimum along an axis, or sorts.
    masks: bool  # It can turn -inf into a finite result, as softmax does.
    recurs: bool  # It scans, or repeats a step many times.
    carries: bool  # It adds step after step, with no matrix product.
    attends: bool  # It calls a fused attention operator.
    rounds: bool  # To whole numbers.
    open_ties: bool  # It chooses among equal values in an order that PyTorch does not define.
    epilogue: bool  # Each of its matrix products goes straight into an activation or a gate.
    products: int
    thresholds: tuple[float, ...]  # Input values at which it may have a kink.


@dataclass(frozen=True)
class Plan:
    on_gpu: bool
    profile: Profile
    traits: Traits
    full: Shape  # The task's own, unless it had to be scaled down.
    battery: Shape  # Where most probes run.
    small: Shape  # Distinct primes that fit in one block.
    odd: Shape  # Distinct primes of several blocks.
    ones: Shape
    longer: tuple[Shape, ...]  # One size at 4 times the task's own in each, and then all sizes larger.
    remainders: tuple[Shape, ...]  # Sizes in a row, if an integer argument may be a stride or a window.
    other_dtypes: tuple[str, ...]
    finest: tuple[str | None, ...]  # The task's own dtype, and a more precise one if declared: it shows smaller faults.
    narrow: tuple[str | None, ...]  # The 16-bit ones among all its dtypes, the coarsest first.
    scalars: tuple[Scalars, ...]
    extremes: tuple[Scalars, ...]  # One argument in each, at a value that may have a path of its own.
    call_scalars: Scalars  # A setting of `forward`'s arguments alone, which the same model must follow.
    backward: bool
    has_parameters: bool
    has_buffers: bool  # That the reference updates.
    has_integers: bool  # Masks, lengths or indices among the inputs.
    has_masks: bool
    training: bool
    sources: tuple[int, ...]  # The dimensions of each random tensor behind the inputs. 0 if it only makes a mask.
    inputs: tuple[int, ...]  # Likewise for the tensors among the inputs,
    outputs: tuple[int, ...]  # and for the outputs.
    layouts: tuple[Layout, ...] = get_args(Layout)  # That a tensor may have.
    has_borders: bool = False  # Of packed sequences, which probes may make uneven.
    declared: tuple[Shape, ...] = ()  # What it is for, besides `full`. They may be as large.
    # From the seed and the candidate.
    seed: int = 0
    guided: tuple[Shape, ...] = ()  # At the candidate's own block sizes and thresholds.
    aligned: tuple[Shape, ...] = ()  # Those of them that may take a path without masks.
    vast: tuple[Shape, ...] = ()  # Past a threshold, a grid limit or 32-bit offsets, and as large as `full` or more.
    configs: int = 0
    special_at_full: bool = False  # The candidate may take another path at `full` than at `battery`.

    @property
    def changed(self) -> Parameters:
        return "scaled" if self.has_parameters else "own"

    @property
    def large(self) -> tuple[Shape, ...]:
        """The shapes that may need much memory."""
        return (self.full, *self.declared, *self.vast)

    @property
    def sized(self) -> tuple[Shape, ...]:
        """Where each kind of value is tried."""
        return (self.battery, self.full) if self.special_at_full else (self.battery,)

    def laid_out(self, layout: Layout, *, backward: bool = False) -> Layouts:
        """Every tensor that can have this layout has it."""
        ranks = enumerate((self.inputs + self.outputs * backward) * (layout in self.layouts))
        return tuple((place, layout) for place, rank in ranks if rank >= LEAST_RANK[layout])

    def at_edges(self, base: Probe) -> Iterator[Probe]:
        """Probes on which a read outside an input faults, used or not. Without a GPU every access is checked."""
        for index in range(min(len(self.inputs) + bool(base.backward), _MAX_EDGES) if self.on_gpu else 0):
            yield base.but(shape=self.small, edge=(index, "start"))
            # Alignment leaves a few bytes after an odd size, and a round size may fill its blocks. The first guided
            # size does neither, but a backward would be compiled for it alone.
            shapes = (self.small, self.battery, *self.longer, *self.guided[: not base.backward])
            yield from (base.but(shape=shape, edge=(index, "end")) for shape in shapes)


LEAST_RANK: dict[Layout, int] = {"transposed": 2, "channels_last": 3, "padded": 2, "sliced": 1, "offset": 1}
