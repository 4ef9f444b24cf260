"""Log-probabilities over a vocabulary."""

import torch

contract = {"family": "softmax", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, vocabulary = 1024, 32000


class Model(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.log_softmax(logits, dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [3 * torch.randn(tokens, vocabulary, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
