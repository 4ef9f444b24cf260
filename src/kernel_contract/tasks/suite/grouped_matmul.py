"""A mixture of experts' products: the first counts[0] tokens use the first matrix, and so on."""

import torch

contract = {"family": "matmul", "level": 4, "split": "train", "dtypes": ["float16", "bfloat16"]}
tokens, experts, inputs, outputs = 8192, 8, 1024, 2048


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return torch.cat([part @ weight for part, weight in zip(x.split(counts.tolist()), weights, strict=True)])


def get_inputs() -> list[torch.Tensor]:
    counts = (torch.randint(experts, (tokens, 1)) == torch.arange(experts)).sum(0)
    weights = torch.randn(experts, inputs, outputs, dtype=torch.bfloat16)
    return [torch.randn(tokens, inputs, dtype=torch.bfloat16), weights, counts]


def get_init_inputs() -> list[int]:
    return []
