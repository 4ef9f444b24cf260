"""One AdamW step, the tenth. Returns the new parameter and both new moments."""

import torch

contract = {
    "family": "optimiser",
    "level": 2,
    "split": "train",
    "dtypes": ["float32"],
    "domain": {"variance": (0, None)},
}
rows, columns = 4096, 4096


class Model(torch.nn.Module):
    def forward(
        self, parameter: torch.Tensor, gradient: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, rate: float
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        mean = 0.9 * mean + 0.1 * gradient
        variance = 0.95 * variance + 0.05 * gradient.square()
        step = (mean / (1 - 0.9**10)) / ((variance / (1 - 0.95**10)).sqrt() + 1e-8)
        return parameter * (1 - 0.1 * rate) - rate * step, mean, variance


def get_inputs() -> list[torch.Tensor | float]:
    return [*(torch.randn(rows, columns) for _ in range(3)), torch.randn(rows, columns).abs(), 0.01]


def get_init_inputs() -> list[int]:
    return []
