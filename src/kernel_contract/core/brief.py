"""What a prompt says about a task."""

from dataclasses import dataclass, field
from typing import get_args

from kernel_contract.core.probe import Layout
from kernel_contract.core.verdict import GATE_TITLES


@dataclass(frozen=True)
class Brief:
    """It crosses HTTP field by field. A client refuses a field that it does not know, so it names its version."""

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
    allowed_ops: tuple[str, ...] = ("matmul", "convolution")  # From version 2.
    # From version 3.
    profile: str = "contract"
    layouts: tuple[str, ...] = get_args(Layout)
    alignment: int | None = None
    multiple_of: dict[str, int] = field(default_factory=dict)
    more_shapes: bool = False  # Its contract has `shapes`.
    # From version 4.
    gates: tuple[str, ...] = tuple(GATE_TITLES)
    own_terms: tuple[str, ...] = ()


FIRST_IN_VERSION = {"allowed_ops": 2, "profile": 3, "layouts": 3, "alignment": 3, "multiple_of": 3, "more_shapes": 3}
FIRST_IN_VERSION |= {"gates": 4, "own_terms": 4}
