"""KL(teacher || student) of each token, in fp32, from the two models' logits."""

import torch

contract = {"family": "loss", "level": 3, "split": "train", "dtypes": ["float32", "float16", "bfloat16"]}
tokens, vocabulary = 512, 32000


class Model(torch.nn.Module):
    def forward(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        log_q, log_p = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).sum(-1)


def get_inputs() -> list[torch.Tensor]:
    return [
        torch.randn(tokens, vocabulary, dtype=torch.bfloat16),
        torch.randn(tokens, vocabulary, dtype=torch.bfloat16),
    ]


def get_init_inputs() -> list[int]:
    return []
