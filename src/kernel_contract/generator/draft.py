"""A task while it is composed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernel_contract.generator.chance import Chance, Option, Paths
from kernel_contract.generator.real_models import TRANSFORMERS, Transformer
from kernel_contract.generator.step import Bounds, Exact, Number, Operand, Size, Step, Tensor, Weight

_ELEMENTS = (1 << 23, 1 << 24, 1 << 25)  # About, in the largest tensor. Enough for a GPU, and quick to judge.
_SECOND_NAMES = {"residual": "skip", "bias": "shift", "weight": "gain", "gate": "out_gate", "keep": "keep_out"}
_SHARED_LINES = ("positions = ", "distance = ")


@dataclass
class Parts:
    """All that a task's file is written from."""

    family: str
    dtype: str
    origin: str = ""
    level: int = 1
    phrases: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    derived: dict[str, str] = field(default_factory=dict)
    settings: dict[str, float] = field(default_factory=dict)  # Arguments of the constructor, besides sizes.
    members: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # By their text in the signature.
    lines: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    domain: dict[str, Bounds] = field(default_factory=dict)
    terms: dict[str, object] = field(default_factory=dict)  # More of its contract.
    allowed_ops: tuple[str, ...] = ()
    has_products: bool = False
    backward: bool = False
    pointless: bool = False


class Draft:
    """`pick` chooses the structure, and no two drafts of a round pick alike. `chance` chooses all else."""

    def __init__(self, family: str, paths: Paths, chance: Chance) -> None:
        self.chance, self._paths = chance, paths
        self.parts = Parts(family, chance.of(("bfloat16", "bfloat16", "bfloat16", "float16", "float32", "float32")))
        self.use(chance.of(TRANSFORMERS))
        self.parts.backward = chance.below(0.3)
        self.words: dict[str, str] = {}  # For placeholders that several steps share.
        self.name, self._value, self._sizes = "h", "", list[str]()
        self._has_parameters, self._has_settings = chance.below(0.5), chance.below(0.4)
        self._taken, self._known = set[str](), set[str]()

    @property
    def narrow(self) -> bool:
        return self.parts.dtype != "float32"

    def pick(self, *options: Option) -> Option:
        return self._paths.pick(options)

    def use(self, model: Transformer) -> None:
        self.model, self.parts.origin = model, model.name

    def size(self, **sizes: int) -> None:
        self.parts.sizes |= sizes

    def derive(self, **sizes: str) -> None:
        """These follow from the others."""
        self.parts.derived |= sizes

    def count_for(self, elements_each: int) -> int:
        """A power of two of things, which together fill a usual tensor."""
        return 1 << max(self.chance.of(_ELEMENTS) // elements_each, 2).bit_length() - 1

    def rows(self, name: str, width: int, *, sequences: bool = False, widest: int = 0) -> str:
        """The sizes of a tensor with a row for each token."""
        tokens = self.count_for(max(width, widest))
        if sequences or self.chance.below(0.4):
            length = min(self.chance.of((512, 1024, 2048, 4096)), tokens // 2)
            self.size(batch=tokens // length, length=length, **{name: width})
            return f"batch, length, {name}"
        self.size(tokens=tokens, **{name: width})
        return f"tokens, {name}"

    def start(self, name: str, first: Tensor) -> None:
        """Its dtype is that of the results."""
        self._sizes, self.words["x"] = first.sizes.split(", "), name
        self.words["dtype"], self._value = f"{name}.dtype", self._operand(name, first)

    def then(self, *options: Step | Sequence[Step] | None) -> None:
        """Take one of these steps. A sequence holds forms of one structure, and None is to take no step."""
        if chosen := self.pick(*options):
            self.take(chosen if isinstance(chosen, Step) else self.chance.of(chosen))

    def take(self, step: Step) -> None:
        parts, before = self.parts, self._words()
        names = {name: self._operand(name, operand) for name, operand in step.operands.items()}
        if "".join(step.code).count("{h}") > 1 and not self._value.isidentifier():
            self._set(self.name, self._value)
        *lines, value = (self._tidy(line.format(**(self.words | names), h=self._value)) for line in step.code)
        parts.lines += [line for line in lines if not (line.startswith(_SHARED_LINES) and line in parts.lines)]
        returned = bool(step.kept) and step.kept not in self._taken and self.chance.below(0.5)
        self._set(self._free(step.kept) if returned else self.name, value)
        parts.results += [self.cast(self._value)] * returned
        parts.phrases += [step.phrase.format(**self.words)] * bool(step.phrase)
        parts.level, parts.backward = max(parts.level, step.level), parts.backward and step.smooth
        parts.pointless, self._known = parts.pointless or bool(step.pointless_on & self._known), step.makes
        self._sizes = step.gives.format(**before).split(", ")

    def multiplies(self, product: str, *, left_to_a_library: float = 0.5) -> None:
        """With its products left to a library, a task is only the work around them."""
        self.parts.has_products = True
        if self.chance.below(left_to_a_library):
            self.parts.allowed_ops, self.parts.level = (product,), 2

    def finish(self, *more: str, cast: bool = True) -> None:
        """The value so far is the first result."""
        own, lines = self.cast(self._value) if cast else self._value, self.parts.lines
        others = [each for each in (*self.parts.results, *more) if each != own]
        if not others and lines[-1].startswith(f"{own} = "):
            own = lines.pop().partition(" = ")[2]
        self.parts.results = [own, *others]

    def cast(self, value: str) -> str:
        return self._tidy(f"{value}.to({self.words['dtype']})")

    def _tidy(self, line: str) -> str:
        if not self.narrow:
            return re.sub(r"\.to\(\w+\.dtype\)|(?<!codes)\.float\(\)", "", line)
        return re.sub(r"\b(\w+)\.float\(\)\.to\(\1\.dtype\)", r"\1", line)

    def _set(self, name: str, value: str) -> None:
        if not value.isidentifier():
            self.parts.lines.append(f"{name} = {value}")
        self._value = value if value.isidentifier() else name

    def _words(self) -> dict[str, str]:
        sizes = self._sizes
        return self.words | {"all": ", ".join(sizes), "rows": ", ".join(sizes[:-1]), "last": sizes[-1]}

    def _free(self, name: str) -> str:
        while name in self._taken:
            name = _SECOND_NAMES.get(name, f"out_{name}")
        self._taken.add(name)
        return name

    def _operand(self, wanted: str, operand: Operand) -> str:
        """Declares it, and gives the code that reads it."""
        parts = self.parts
        if isinstance(operand, Size):
            parts.sizes.setdefault(wanted, self.chance.of(operand.values))
            return wanted
        if isinstance(operand, Number):
            return self._number(wanted, operand)
        name = self._free(wanted)
        if isinstance(operand, Exact):
            parts.inputs[name] = re.sub(r"(, \w+),\)", r"\1)", operand.draw.format(**self._words()))
            return name
        sizes = operand.sizes.format(**self._words())
        draw = operand.draw.format(sizes + f", dtype=torch.{parts.dtype}" * self.narrow, **self._words())
        if isinstance(operand, Weight) and self._has_parameters and not operand.domain:
            parts.members[name] = f"nn.Parameter({draw})"
            name = f"self.{name}"
        else:
            parts.inputs[name] = draw
            parts.domain |= {name: operand.domain} if operand.domain else {}
        return name + ".float()" * (self.narrow and operand.widened)

    def _number(self, wanted: str, number: Number) -> str:
        parts, value = self.parts, self.chance.of(number.values)
        if not (self._has_settings or number.passed):
            return repr(value)
        if wanted == "eps" and wanted in parts.settings:
            return "self.eps"
        name = self._free(wanted)
        parts.domain |= {name: number.domain} if number.domain else {}
        if number.passed and isinstance(value, float):
            parts.inputs[f"{name}: float"] = repr(value)
            return name
        parts.settings[name], parts.members[name] = value, name
        return f"self.{name}"
