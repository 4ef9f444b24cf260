"""What a prompt says about a task."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Brief:
    """It crosses HTTP field by field, and released clients refuse a field that they do not know."""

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
