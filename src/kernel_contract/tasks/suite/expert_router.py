"""Choose the two best experts for each token, the earlier on a tie. Returns their probabilities and numbers."""

import torch

contract = {"family": "top_k", "level": 3, "split": "test", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, experts = 131072, 128


class Model(torch.nn.Module):
    def forward(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = logits.sort(dim=-1, descending=True, stable=True).indices[:, :2].clone()
        return logits.float().softmax(-1).gather(-1, chosen), chosen


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(tokens, experts)]


def get_init_inputs() -> list[int]:
    return []
