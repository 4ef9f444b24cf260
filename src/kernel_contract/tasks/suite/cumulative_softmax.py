"""The cumulative distribution of each row of logits, in fp32, as nucleus sampling needs it."""

import torch

contract = {"family": "scan", "level": 3, "split": "test", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, vocabulary = 1024, 32000


class Model(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().softmax(-1).cumsum(-1)


def get_inputs() -> list[torch.Tensor]:
    return [3 * torch.randn(tokens, vocabulary)]


def get_init_inputs() -> list[int]:
    return []
