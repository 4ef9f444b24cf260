"""Find where a candidate's verdict turns as every tolerance is scaled."""

from collections.abc import Callable

SCALES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)


def least_passing_scale(passes: Callable[[float], bool], *, at_default: bool) -> float | None:
    """None if no scale passes. A pass is taken to hold at every looser scale, and a failure at every tighter one."""
    if at_default:
        least, tighter = 1.0, [scale for scale in SCALES if scale < 1]
    elif passes(SCALES[-1]):
        least, tighter = SCALES[-1], [scale for scale in SCALES[:-1] if scale > 1]
    else:
        return None
    for scale in reversed(tighter):
        if not passes(scale):
            break
        least = scale
    return least
