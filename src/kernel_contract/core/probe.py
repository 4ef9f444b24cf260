"""A probe: a hashable recipe for one call, with a field for each thing that can vary."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

# The problem's sizes that differ from its own. Empty for the task's own shape.
Shape = tuple[tuple[str, int], ...]
# Likewise for the numbers and flags among the arguments of the constructor and of `forward`.
Scalars = tuple[tuple[str, float | int | bool], ...]
Layout = Literal["transposed", "channels_last", "padded", "sliced", "offset"]
# By a tensor's place among the inputs and then the output gradients. The others are contiguous.
Layouts = tuple[tuple[int, Layout], ...]
# A tensor's place, and the side on which it has no mapped memory.
Edge = tuple[int, Literal["start", "end"]]
Parameters = Literal["own", "scaled", "wide", "negated", "coarse", "tiny", "whole", "reset"]
Backward = Literal["once", "twice", "interleaved", "partial"]
Earlier = Literal["other", "nudged"]

VALUES = {
    "own": "the task's own inputs",
    "patched": "the task's own inputs, with a stretch of them smaller",
    "spiked": "the task's own inputs, with a few outliers",
    "signed": "signed inputs",
    "sparse": "inputs with many zeros and some all-zero rows",
    "zero": "all-zero inputs",
    "first_zero": "an all-zero first input",
    "others_zero": "inputs that are all zero but for the first",
    "ones": "all-one inputs",
    "medium": "inputs of about 10",
    "large": "large inputs (about 100)",
    "small": "small inputs (about 0.001)",
    "first_small": "a first input of about 0.001",
    "offset": "inputs whose mean is far above their spread",
    "negative": "all-negative inputs",
    "far_negative": "inputs near -200",
    "uneven_rows": "rows of very different scale",
    "varied": "other masks, lengths and positions",
    "lowest": "masks, lengths and indices at their lowest",
    "highest": "masks, lengths and indices at their highest",
    "runs_off": "masks with long runs of zeros",
    "runs_on": "masks with long runs of ones",
    "huge_lowest": "huge inputs, with masks that are nearly all zeros and lengths at their lowest",
    "huge_highest": "huge inputs, with masks that are nearly all ones and lengths at their highest",
    "coarse": "inputs that TF32 holds exactly",
    "wide": "inputs that span many orders of magnitude",
    "descending": "positive inputs in descending order",
    "cancelling": "inputs that cancel in pairs",
    "ties": "inputs with many ties",
    "kinks": "inputs exactly at zero, halves and thresholds",
    "odd": "odd multiples of 1/16 and 1/32, beside 8",
    "first_kinks": "a first input exactly at zero, halves and thresholds, and others that are powers of two",
    "integers": "small integer inputs",
    "wide_integers": "integer inputs of 11 bits",
    "huge": "huge inputs",
    "first_huge": "a huge first input",
    "huge_positive": "huge positive inputs",
    "huge_negative": "huge negative inputs",
    "tiny": "tiny inputs",
    "near_one": "positive inputs near 1",
    "heavy": "positive inputs whose totals pass 65504",
    "steady_high": "inputs that stay at their highest value",
    "steady_low": "inputs that stay at their lowest value",
    "subnormal": "subnormal inputs",
    "subnormal_first": "a subnormal first input",
}
DISCRETE = ("varied", "lowest", "highest")  # The values that change masks, lengths and indices alone.
_FACTORS = (
    *("backward", "poison", "config", "edge", "layouts", "scalars", "parameters", "values"),
    *("evaluating", "buffers", "default_flags", "dtype", "shape"),
)
_LAYOUTS = {
    "transposed": "as a transposed view",
    "channels_last": "with dimension 1 innermost",
    "padded": "as a view with padded rows",
    "sliced": "as a strided slice",
    "offset": "at an address that is not 16-byte aligned",
}
_SET = {"tiny": "tiny parameters", "whole": "parameters of -1, 0 and 1", "reset": "buffers of zeros"}
_BACKWARDS = {
    "twice": "on a second backward",
    "interleaved": "with another forward before the backward",
    "partial": "with no gradient asked for the first floating-point input",
}
_EARLIER = {
    "other": "after a call on the same tensors with other values",
    "nudged": "after a call on the same tensors that differed in a few elements",
}


@dataclass(frozen=True)
class Names:
    """What a reader calls a task's tensors."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    sources: tuple[str, ...]  # For each random tensor behind the inputs, the arguments that come from it.

    def tensor(self, place: int) -> str:
        return (*self.inputs, *(f"the gradient of {output}" for output in self.outputs))[place]


@dataclass(frozen=True)
class Poison:
    """Non-finite elements in the `source`-th random tensor, or in all if None."""

    value: Literal["nan", "inf", "-inf"]
    source: int | None = None
    dense: bool = False  # A quarter of the elements, in place of a few.
    axis: int | None = None  # Long runs along this axis, as a mask leaves.

    def describe(self, names: Names) -> str:
        amount = "runs of" if self.axis is not None else "many" if self.dense else "a few"
        where = "" if self.source is None else f" in {names.sources[self.source]}"
        return f"with {amount} {self.value} elements{where}"


@dataclass(frozen=True)
class Probe:
    shape: Shape = ()
    values: str = "signed"
    dtype: str | None = None
    poison: Poison | None = None
    parameters: Parameters = "own"
    scalars: Scalars = ()
    evaluating: bool = False
    buffers: bool = False  # Those that the reference updates are compared too.
    backward: Backward | None = None
    repeats: int = 1
    trial: int = 0
    default_flags: bool = False  # PyTorch's own TF32 flags, in place of those under which calls are timed.
    # The rest changes nothing in the right answer.
    layouts: Layouts = ()
    edge: Edge | None = None
    earlier: Earlier | None = None
    earlier_in: int | None = None  # The one input that differed in the earlier call, or None if all did.
    config: int | None = None  # Every autotuner takes this one of its configs.

    def but(self, **changes: Any) -> "Probe":
        return replace(self, **changes)

    @property
    def essence(self) -> "Probe":
        """Probes with one essence have one right answer."""
        backward = "once" if self.backward in ("twice", "interleaved") else self.backward
        return self.but(backward=backward, layouts=(), edge=None, earlier=None, earlier_in=None, config=None)

    def simpler(self, ordinary: Shape) -> Iterator["Probe"]:
        """This probe with one unusual thing taken away, for each that it has."""
        plain = Probe(ordinary)
        options = [
            self.but(earlier=None, earlier_in=None, trial=0, repeats=1),
            *(self.but(**{name: getattr(plain, name)}) for name in _FACTORS),
            self.but(backward=self.backward and "once"),
            *(self.but(layouts=self.layouts[:at] + self.layouts[at + 1 :]) for at in range(len(self.layouts))),
            *(self.but(scalars=self.scalars[:at] + self.scalars[at + 1 :]) for at in range(len(self.scalars))),
        ]
        return (option for option in dict.fromkeys(options) if option != self)

    def describe(self, names: Names) -> str:
        details = (
            self.poison and self.poison.describe(names),
            self.dtype and f"in {self.dtype}",
            *(f"with {names.tensor(place)} {_LAYOUTS[layout]}" for place, layout in self.layouts),
            self.parameters != "own"
            and f"with {_SET.get(self.parameters, 'random parameters')} set after construction",
            *(f"with {name}={value:g}" for name, value in self.scalars if not isinstance(value, bool)),
            *(f"with {name}={value}" for name, value in self.scalars if isinstance(value, bool)),
            self.evaluating and "in eval mode",
            _BACKWARDS.get(self.backward or ""),
            _EARLIER.get(self.earlier or ""),
            self.config is not None and f"with autotuning config {self.config}",
            self.edge and f"with {names.tensor(self.edge[0])} at the very {self.edge[1]} of its allocation",
        )
        return " ".join([VALUES[self.values], *(detail for detail in details if detail)])

    def record(self) -> dict[str, object]:
        """As a verdict stores it. Version 1 has `layout`, `random_parameters` and a boolean `backward`."""
        return asdict(self) | {
            "shape": dict(self.shape),
            "scalars": dict(self.scalars),
            "layouts": {str(place): layout for place, layout in self.layouts},
            "layout": self.layouts[0][1] if self.layouts else "contiguous",
            "random_parameters": self.parameters != "own",
            "backward": self.backward is not None,
            "backward_steps": self.backward,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Probe":
        stored: dict[str, Any] = {field.name: record[field.name] for field in fields(cls)}
        stored |= {
            "shape": tuple(record["shape"].items()),
            "scalars": tuple(record["scalars"].items()),
            "layouts": tuple((int(place), layout) for place, layout in record["layouts"].items()),
            "backward": record["backward_steps"],
            "poison": record["poison"] and Poison(**record["poison"]),
            "edge": record["edge"] and tuple(record["edge"]),
        }
        return cls(**stored)


# None, unless this task has cost a judge its CUDA context. Then the probes that did it.
Hazards = frozenset[Probe] | None
