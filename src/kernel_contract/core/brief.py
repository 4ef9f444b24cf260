"""What a prompt says about a task."""

from dataclasses import dataclass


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
