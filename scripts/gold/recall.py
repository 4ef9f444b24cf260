"""Train a one-layer model on associative recall with each member: through the kernels, and in plain PyTorch.

A sequence lists key-value pairs and then repeats them in another order. Only the state can tell a repeated key's value.
"""

import argparse
import json
import math
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import torch
import without_gpu
from cases import GATES, Case
from torch import nn

SYMBOLS, PAIRS, HEADS, HEAD_SIZE = 64, 24, 2, 64
WIDTH = HEADS * HEAD_SIZE


class Recall(nn.Module):
    def __init__(self, member: str, *, kernels: bool) -> None:
        super().__init__()
        self.case, self.kernels = Case(member, normalise=True, states=False, scale=1.0), kernels
        self.embedding = nn.Embedding(2 * SYMBOLS, WIDTH)
        self.layouts = {"q": "K", "k": "K", "v": "V"} | GATES[member]
        # Each projection sees a token and the one before it.
        self.projections = nn.ModuleDict(
            {name: nn.Linear(2 * WIDTH, WIDTH if last else HEADS) for name, last in self.layouts.items()}
        )
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        x = torch.cat([x, nn.functional.pad(x, (0, 0, 1, -1))], dim=-1)
        inputs = {}
        for name, last in self.layouts.items():
            y = self.projections[name](x)
            y = y.unflatten(-1, (HEADS, HEAD_SIZE)) if last else y
            y = y if name in ("q", "k", "v") else nn.functional.logsigmoid(y + 5) if name == "g" else y.sigmoid()
            inputs[name] = y.bfloat16() if self.kernels and name != "g" else y
        out, _ = self.case.ours(inputs) if self.kernels else self.case.token_by_token(inputs)
        logits: torch.Tensor = self.head(out.float().flatten(2))
        return logits


def batch(size: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and the value that follows each repeated key."""
    keys = torch.rand(size, SYMBOLS, generator=generator).argsort()[:, :PAIRS]
    pairs = torch.stack([keys + SYMBOLS, torch.randint(SYMBOLS, (size, PAIRS), generator=generator)], dim=-1)
    again = pairs.take_along_dim(torch.rand(size, PAIRS, 1, generator=generator).argsort(1), 1)
    return torch.cat([pairs, again], dim=1).flatten(1), again[..., 1]


def train(member: str, steps: int, size: int, device: str, *, kernels: bool) -> list[float]:
    torch.manual_seed(0)
    model, generator = Recall(member, kernels=kernels).to(device), torch.Generator().manual_seed(0)
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        tokens, answers = (x.to(device) for x in batch(size, generator))
        with without_gpu.as_if_on_gpu() if device == "cpu" and kernels else nullcontext():
            loss = nn.functional.cross_entropy(model(tokens)[:, 2 * PAIRS :: 2].mT, answers)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def plot(curves: dict[str, dict[str, list[float]]], path: Path) -> None:
    figure, grid = import_module("matplotlib.pyplot").subplots(
        2, 3, figsize=(9, 4.6), sharex=True, sharey=True, layout="constrained"
    )
    for axes, (member, runs) in zip(grid.flat, curves.items(), strict=False):
        for (label, losses), style in zip(runs.items(), ("-", "--"), strict=True):
            axes.plot(losses, style, label=label)
        axes.set_title(member)
    grid[0, 0].legend(frameon=False)
    figure.supxlabel("Step")
    figure.supylabel("Loss")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", nargs="+", choices=GATES, default=list(GATES))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--out", type=Path, help="write the losses here, as JSON")
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        without_gpu.interpret()
    curves = {}
    for member in options.members:
        ours, plain = (
            train(member, options.steps, options.batch, device, kernels=kernels) for kernels in (True, False)
        )
        if not all(map(math.isfinite, ours)):
            raise SystemExit(f"the loss of {member} is not finite")
        gap = max(abs(a - b) for a, b in zip(ours, plain, strict=True))
        print(
            f"{member}: {ours[0]:.3f} to {ours[-1]:.3f}, PyTorch to {plain[-1]:.3f}, largest gap {gap:.3f}", flush=True
        )
        curves[member] = {"gdn_ref, bf16": ours, "PyTorch, fp32": plain}
    if options.out:
        options.out.write_text(json.dumps(curves))
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
