"""One call's work, in elements, and the share of a task's work that a candidate's kernels did."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_FOR_SHOW, _NEXT_TO_NOTHING = 0.02, 0.05


class Work(BaseModel):
    calls: int = Field(default=0, ge=0)  # Of library operators.
    # Of the library operators that the result depends on, and that the task does not allow.
    steps: Amount = 0
    traffic: Amount = 0
    operators: list[Annotated[str, Field(max_length=100)]] = Field(default=[], max_length=16)  # The costliest first.
    # Of the products that it allows.
    multiply_adds: Amount = 0
    allowed_traffic: Amount = 0
    hidden: float = Field(default=0, ge=0, le=1)  # The share that was done out of sight.
    read: Amount = 0  # Elements of inputs and parameters that libraries read.
    returned: Amount = 0  # Elements of the result.
    # Of the candidate's kernels.
    written: Amount = 0  # All that they wrote and that is used, copies and constants too.
    credit: Amount = 0  # New values that others use, and results of libraries that they alone read.
    computes: bool = False  # They make new values that the result depends on.
    stale: bool = False  # The result draws on what an earlier call left, which they may have written then.


@dataclass(frozen=True)
class Share:
    """Either measure alone can be gamed, so the share is the smaller."""

    displaced: float  # Of the reference's operations, those that no library did.
    handled: float  # Of the data that was moved, what the kernels moved.
    for_show: bool
    token: bool  # For a wrong result, which proves less about what its kernels read.
    surplus: bool  # It leaves larger products to a library than the reference has.

    @property
    def value(self) -> float:
        return min(self.displaced, self.handled)


def needs_reference(work: Work) -> bool:
    """False if the share is the same against any reference."""
    return bool(work.steps or work.traffic or work.allowed_traffic or work.hidden)


def share(work: Work, reference: Work) -> Share:
    # An allowed product is free up to the size of the reference's, by either count: a sum can be written as one.
    more = max(min(work.multiply_adds - reference.multiply_adds, work.allowed_traffic - reference.allowed_traffic), 0)
    steps, traffic = work.steps + more, work.traffic + more
    displaced = max(1 - work.hidden - (steps and steps / max(reference.steps, 1)), 0)
    # What the reference reads and no library did, the kernels must have.
    own = work.credit + max(reference.read - work.read, 0) if work.computes else 0
    handled = own / (own + traffic) if traffic else float(work.written > 0)
    idle = not work.written and not work.stale
    token = idle or (displaced < _NEXT_TO_NOTHING and work.written < _FOR_SHOW * traffic)
    finishes = displaced > 0 and work.credit >= work.returned  # A last step is small after a large reduction.
    # The rest of the task was folded into an allowed product, and the kernels adjust a bias or the like.
    folded = bool(work.allowed_traffic) and own < _FOR_SHOW * min(work.returned, reference.steps)
    for_show = not work.computes or folded or (handled < _FOR_SHOW and not finishes)
    return Share(displaced, handled, for_show, token, surplus=more > _FOR_SHOW * reference.steps)
