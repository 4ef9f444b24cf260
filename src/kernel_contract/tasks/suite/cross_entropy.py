"""The loss of each token, in fp32. A target of -100 is ignored, and costs 0."""

import torch

contract = {
    "family": "loss",
    "level": 2,
    "split": "train",
    "dtypes": ["float32", "float16", "bfloat16"],
    "backward": True,
}
tokens, vocabulary = 1024, 32000


class Model(torch.nn.Module):
    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def get_inputs() -> list[torch.Tensor]:
    targets = torch.randint(vocabulary, (tokens,)).masked_fill(torch.randint(8, (tokens,)) == 0, -100)
    return [3 * torch.randn(tokens, vocabulary, dtype=torch.bfloat16), targets]


def get_init_inputs() -> list[int]:
    return []
