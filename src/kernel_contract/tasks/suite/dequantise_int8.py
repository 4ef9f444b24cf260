"""Turn int8 codes back into weights, with a scale and a zero point for each row."""

import torch

contract = {"family": "quantisation", "level": 1, "split": "test", "dtypes": ["float32", "float16", "bfloat16"]}
rows, columns = 8192, 4096


class Model(torch.nn.Module):
    def forward(self, codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor) -> torch.Tensor:
        return ((codes.float() - zero_points.float()[:, None]) * scales.float()[:, None]).to(scales.dtype)


def get_inputs() -> list[torch.Tensor]:
    codes = torch.randint(-128, 128, (rows, columns), dtype=torch.int8)
    return [codes, torch.rand(rows, dtype=torch.bfloat16), torch.randint(-128, 128, (rows,), dtype=torch.int8)]


def get_init_inputs() -> list[int]:
    return []
