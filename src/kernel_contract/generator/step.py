"""One step of a model, as data: what the task's summary calls it, its code, and what that code reads.

In code, `{h}` is the value so far and `{dtype}` the task's. In sizes, `{all}` are that value's, `{last}` is its last
and `{rows}` the others.
"""

from dataclasses import dataclass
from typing import Any

Bounds = tuple[float | None, float | None]


@dataclass(frozen=True)
class Tensor:
    """An argument of `forward`. In `draw`, `{}` stands for its sizes and dtype."""

    sizes: str = "{all}"
    draw: str = "torch.randn({})"
    domain: Bounds | None = None
    widened: bool = True  # To fp32 where it is read.


@dataclass(frozen=True)
class Weight(Tensor):
    """A parameter in some tasks, and an argument in others."""

    sizes: str = "{last}"


@dataclass(frozen=True)
class Exact:
    """An argument whose dtype does not follow the task's, such as a mask or an index."""

    draw: str


@dataclass(frozen=True)
class Number:
    """A literal in some tasks, and an argument of the constructor in others."""

    values: tuple[float, ...]
    domain: Bounds | None = None
    passed: bool = False  # Always an argument, of `forward` if it is a float.


@dataclass(frozen=True)
class Size:
    """A new size for the operands that follow."""

    values: tuple[int, ...]


Operand = Tensor | Exact | Number | Size


class Step:
    def __init__(
        self,
        phrase: str,
        *code: str,
        level: int = 1,
        gives: str = "{all}",
        smooth: bool = True,
        kept: str = "",
        makes: str = "",
        pointless_on: str = "",
        **operands: Any,
    ) -> None:
        """The last line of `code` is the new value, of sizes `gives`. A task has a backward only if all its steps are
        `smooth`. Some tasks also return a value that is `kept`, under that name.

        A step `makes` its value positive, bounded, monotone, a variance or a product. No task has a step that is
        `pointless_on` such a value, which a kernel could leave out or fold away.
        """
        self.phrase, self.code, self.level, self.gives = phrase, code, level, gives
        self.smooth, self.kept, self.makes, self.pointless_on = smooth, kept, {*makes.split()}, {*pointless_on.split()}
        self.operands: dict[str, Operand] = operands
