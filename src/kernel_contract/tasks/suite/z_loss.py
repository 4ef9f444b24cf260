"""The squared log-partition of each token, in fp32, which keeps logits from drifting."""

import torch

contract = {"family": "loss", "level": 2, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, vocabulary = 1024, 32000


class Model(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().logsumexp(-1).square()


def get_inputs() -> list[torch.Tensor]:
    return [3 * torch.randn(tokens, vocabulary, dtype=torch.bfloat16)]


def get_init_inputs() -> list[int]:
    return []
