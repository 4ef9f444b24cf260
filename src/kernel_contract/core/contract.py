"""What a problem may declare about itself, in a module-level dict named `contract`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from kernel_contract.core.errors import Unscorable

Split = Literal["train", "test", "gold"]


class Contract(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    dtypes: tuple[Literal["float32", "float16", "bfloat16"], ...] = ()
    backward: bool = False
    fixed: tuple[str, ...] = ()  # Sizes that never vary.
    spread: int = Field(default=0, ge=0)  # Trailing output dimensions over which a NaN may spread.
    domain: dict[str, tuple[float | None, float | None]] = {}  # Bounds on arguments and on sizes.
    multiple_of: dict[str, PositiveInt] = {}  # For sizes.
    alignment: Literal[16, 32, 64, 128, 256] | None = None  # Bytes, of each input's address.
    layouts: tuple[Literal["contiguous", "transposed", "channels_last", "padded", "sliced"], ...] | None = None
    shapes: tuple[dict[str, PositiveInt], ...] = ()  # What it is for, besides the task's own sizes.
    reduced: dict[str, int] = {}  # The least that a size becomes when the task is scaled down.
    training_step: bool = False  # With `backward`: every probe, and the timing, includes the backward.
    fused: bool = False  # The reference counts as one operator, whose inner values stay in fp32.
    baseline: str | None = Field(default=None, pattern=r"^\w+(\.\w+)*:\w+$")  # Timed in place of the reference.
    allowed_ops: tuple[str, ...] | None = None  # What a candidate may leave to a library.
    family: str | None = None
    level: int | None = Field(default=None, ge=1)
    split: Split = "train"


def parse_contract(declared: object) -> Contract:
    """Anything but a dict is some other variable that happens to have this name."""
    try:
        contract = Contract.model_validate(declared if isinstance(declared, dict) else {})
    except ValidationError as error:
        first = error.errors()[0]
        raise Unscorable(f"the problem's contract is invalid: {first['loc'][0]}: {first['msg']}") from None
    for name, (low, high) in contract.domain.items():
        if low is high is None or (low is not None and high is not None and low >= high):
            raise Unscorable(f"the problem's contract is invalid: domain: {name} needs a bound, and low below high")
    return contract
