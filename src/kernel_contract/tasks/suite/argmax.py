"""Greedy decoding: the first position of the largest logit."""

import torch

contract = {"family": "top_k", "level": 1, "split": "test", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, vocabulary = 1024, 32000


class Model(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.argmax(-1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, vocabulary)]


def get_init_inputs() -> list[int]:
    return []
