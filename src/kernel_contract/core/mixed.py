"""Whether a group's rewards differ by enough to learn from."""

from collections.abc import Iterable

TOLERANCE = 0.1


def is_mixed(rewards: Iterable[float | None], tolerance: float = TOLERANCE) -> bool:
    """Their range is more than `tolerance` of the largest magnitude among them. None is unscored."""
    scored = [reward for reward in rewards if reward is not None] or [0.0]
    low, high = min(scored), max(scored)
    return high - low > tolerance * max(high, -low)
