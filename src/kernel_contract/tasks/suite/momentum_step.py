"""One step of SGD with Nesterov momentum and a clipped gradient. Returns the new parameter and velocity."""

import torch

contract = {"family": "optimiser", "level": 1, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
rows, columns = 4096, 4096


class Model(torch.nn.Module):
    def forward(
        self, parameter: torch.Tensor, gradient: torch.Tensor, velocity: torch.Tensor, rate: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        clipped = gradient.float().clamp(-1, 1)
        velocity = 0.9 * velocity.float() + clipped
        moved = parameter.float() - rate * (clipped + 0.9 * velocity)
        return moved.to(parameter.dtype), velocity.to(parameter.dtype)


def get_inputs() -> list[torch.Tensor | float]:
    return [*(torch.randn(rows, columns) for _ in range(3)), 0.1]


def get_init_inputs() -> list[int]:
    return []
