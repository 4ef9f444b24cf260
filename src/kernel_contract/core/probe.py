"""Probes: hashable recipes for inputs, and the facts about a task that gates need to choose them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from kernel_contract.core.verdict import Profile

# The problem's module-level sizes that differ from its own. Empty for the task's own shape.
Shape = tuple[tuple[str, int], ...]
Layout = Literal["contiguous", "transposed", "sliced", "offset"]
# A tensor's place among the inputs and cotangents, and the side on which it has no mapped memory.
Edge = tuple[int, Literal["start", "end"]]

VALUES = {
    "own": "the task's own inputs",
    "signed": "signed inputs",
    "zero": "all-zero inputs",
    "large": "large inputs (about 100)",
    "small": "small inputs (about 0.001)",
    "offset": "inputs whose mean is far above their spread",
    "negative": "all-negative inputs",
    "far_negative": "inputs near -200",
    "uneven_rows": "rows of very different scale",
    "wide": "inputs that span many orders of magnitude",
    "descending": "positive inputs in descending order",
    "cancelling": "inputs that cancel in pairs",
    "ties": "inputs with many ties",
    "integers": "small integer inputs",
    "wide_integers": "integer inputs of 11 bits",
    "huge": "huge inputs",
    "huge_positive": "huge positive inputs",
    "huge_negative": "huge negative inputs",
    "tiny": "tiny inputs",
    "near_one": "positive inputs near 1",
    "heavy": "positive inputs whose totals pass 65504",
    "subnormal": "subnormal inputs",
    "subnormal_first": "a subnormal first input",
}
_MAX_EDGES = 8
_LAYOUTS = {
    "transposed": "as transposed views",
    "sliced": "as strided slices",
    "offset": "at an address that is not 16-byte aligned",
}


@dataclass(frozen=True)
class Poison:
    """Overwrite a few elements (a quarter, if dense) of the `source`-th random tensor, or of all if None."""

    value: Literal["nan", "inf", "-inf"]
    source: int | None = None
    dense: bool = False


@dataclass(frozen=True)
class Probe:
    shape: Shape = ()
    values: str = "signed"
    dtype: str | None = None
    layout: Layout = "contiguous"
    poison: Poison | None = None
    random_parameters: bool = False
    backward: bool = False
    repeats: int = 1
    trial: int = 0
    edge: Edge | None = None

    def but(self, **changes: Any) -> "Probe":
        return replace(self, **changes)

    def describe(self) -> str:
        parts = [VALUES[self.values]]
        if self.poison:
            amount = "many" if self.poison.dense else "a few"
            where = "" if self.poison.source is None else f" in random input {self.poison.source}"
            parts.append(f"with {amount} {self.poison.value} elements{where}")
        if self.dtype:
            parts.append(f"in {self.dtype}")
        if self.layout != "contiguous":
            parts.append(_LAYOUTS[self.layout])
        if self.random_parameters:
            parts.append("with random parameters")
        if self.edge is not None:
            parts.append(f"with tensor {self.edge[0]} at the very {self.edge[1]} of its allocation")
        return " ".join(parts)


@dataclass(frozen=True)
class Plan:
    """All that a gate knows about the task."""

    on_gpu: bool
    profile: Profile
    full: Shape  # The task's own, unless it had to be scaled down.
    battery: Shape  # Where most probes run.
    small: Shape
    odd: tuple[Shape, ...]  # Primes and ones.
    longer: tuple[Shape, ...]  # One size above the task's own in each.
    other_dtypes: tuple[str, ...]
    backward: bool
    reduces: bool
    has_parameters: bool
    sources: int  # Random floating-point tensors behind the inputs.
    tensors: int  # Tensors among the inputs.
    finest: tuple[str | None, ...]  # The task's own dtype, and a more precise one if declared: it shows smaller faults.

    def at_edges(self, base: Probe) -> Iterator[Probe]:
        """Probes on which a read outside an input faults, used or not. Without a GPU every access is checked."""
        for index in range(min(self.tensors + base.backward, _MAX_EDGES) if self.on_gpu else 0):
            yield base.but(shape=self.small, edge=(index, "start"))
            # Alignment leaves a few bytes after an odd size, and a round size may fill its blocks, so try both.
            yield from (
                base.but(shape=shape, edge=(index, "end")) for shape in (self.small, self.battery, *self.longer)
            )


@dataclass(frozen=True)
class Brief:
    """What a prompt says about a task."""

    name: str
    source: str
    inputs: str
    sizes: dict[str, int]
    dtypes: tuple[str, ...]
    backward: bool
    training: bool
    training_step: bool
    tf32: bool
    domain: dict[str, tuple[float | None, float | None]]
    on_gpu: bool
