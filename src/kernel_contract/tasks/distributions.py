"""The values behind each probe. Each function refills one random tensor in place."""

from collections.abc import Callable

import torch

from kernel_contract.core.probe import Poison

# Takes the tensor, the working dtype, and the tensor's place among the task's random tensors.
Fill = Callable[[torch.Tensor, torch.dtype, int], object]


def _octaves(dtype: torch.dtype) -> int:
    return 3 if dtype == torch.float16 else 8


def _uneven_rows(x: torch.Tensor, dtype: torch.dtype, place: int) -> None:
    exponents = x.new_empty((len(x),) + (1,) * (x.dim() - 1)).uniform_(-_octaves(dtype), _octaves(dtype))
    x.normal_().mul_(exponents.exp2_())


def _wide(x: torch.Tensor, dtype: torch.dtype, place: int) -> None:
    x.normal_().mul_(torch.empty_like(x).uniform_(-2 * _octaves(dtype), _octaves(dtype)).exp2_())


def _descending(x: torch.Tensor, dtype: torch.dtype, place: int) -> None:
    x.copy_(x.uniform_(-2 * _octaves(dtype), 2).exp2_().sort(descending=True).values)


def _wide_integers(x: torch.Tensor, dtype: torch.dtype, place: int) -> None:
    """Exact in TF32, and not in bf16."""
    most = 2047 if place == 0 else 1
    x.copy_(torch.empty_like(x, dtype=torch.float32).random_(-most, most + 1))


def _cancelling(x: torch.Tensor, dtype: torch.dtype, place: int) -> None:
    x.normal_(0, 8)
    if place == 0 and (half := x.shape[-1] // 2):
        x[..., half : 2 * half].normal_(0, 2**-6).sub_(x[..., :half])


FILLS: dict[str, Fill] = {
    "own": lambda x, dtype, place: None,
    "signed": lambda x, dtype, place: x.normal_(),
    "zero": lambda x, dtype, place: x.zero_(),
    "large": lambda x, dtype, place: x.normal_(0, 100),
    "small": lambda x, dtype, place: x.normal_(0, 1e-3),
    # Far enough out that E[x^2] - E[x]^2 loses the variance, while x - E[x] keeps it.
    "offset": lambda x, dtype, place: x.normal_(torch.finfo(dtype).eps ** -0.5 / 3, 1),
    "negative": lambda x, dtype, place: x.uniform_(-4, -0.1),
    "far_negative": lambda x, dtype, place: x.normal_(-200, 2),
    "uneven_rows": _uneven_rows,
    "wide": _wide,
    "descending": _descending,
    "cancelling": _cancelling,
    "ties": lambda x, dtype, place: x.random_(-1, 2),
    "integers": lambda x, dtype, place: x.random_(-4, 5),
    "wide_integers": _wide_integers,
    "near_one": lambda x, dtype, place: x.uniform_(0.5, 1.5),
    "huge_positive": lambda x, dtype, place: x.uniform_(0.5, 1.5),
    "huge_negative": lambda x, dtype, place: x.uniform_(-1.5, -0.5),
    "heavy": lambda x, dtype, place: x.uniform_(2**14, 2**15) if place == 0 else x.uniform_(0.5, 1.5),
}
INTEGER_VALUED = ("ties", "integers", "wide_integers")
SUBNORMAL = ("subnormal", "subnormal_first")


def scale(values: str, dtype: torch.dtype, place: int) -> float:
    """Probes of range scale the inputs after the task has made them."""
    half = dtype == torch.float16
    if values == "huge":
        return 2.0**10 if half else 2.0**20
    if values in ("huge_positive", "huge_negative"):
        return 2.0**15 if half else 2.0**32
    if values == "tiny":
        return 2.0**-10 if half else 2.0**-28
    if values == "subnormal" or (values == "subnormal_first" and place == 0):
        return torch.finfo(dtype).tiny / 8
    return 1.0


def poison(x: torch.Tensor, recipe: Poison, value: float) -> None:
    if recipe.dense:
        x.masked_fill_(torch.rand(x.shape, device=x.device) < 0.25, value)
    elif x.numel():
        for position in (0, int(torch.randint(x.numel(), (), device="cpu")), x.numel() - 1):
            x[unravel(position, x.shape)] = value


def unravel(position: int, shape: torch.Size) -> tuple[int, ...]:
    index = []
    for size in reversed(shape):
        position, remainder = divmod(position, size)
        index.append(remainder)
    return tuple(reversed(index))
