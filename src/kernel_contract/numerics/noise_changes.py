"""What the noise kernel can do to a tensor. It is apart from that kernel, since a judge on the CPU needs no Triton."""

from enum import IntEnum


class Change(IntEnum):
    JITTER = 0  # Away from zero or towards it, by `relative` and by `absolute`.
    JITTER_BY_EACH = 1  # `absolute` multiplies a tensor of amounts.
    TRUNCATE = 2  # By `relative` times the bits that TF32 drops.
    SHRINK = 3  # By a random share of `relative`.
    LEAN = 4  # By `relative`, and equal elements the same way.
