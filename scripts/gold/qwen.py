"""Train a Qwen3-Next from transformers, with random weights and its real heads, through PyTorch, gdn_ref and fla.

It prints each one's losses and step time, and how many tokens it then generates as the PyTorch path does.
"""

import argparse
import inspect
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from peer import from_fla, tuned
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from kernel_contract import gdn_ref

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS, PERIOD, GENERATED = 1024, 97, 32


def train(options: argparse.Namespace, chunked: Any, by_token: Any) -> tuple[list[float], float, torch.Tensor]:
    """The losses, the median milliseconds of a step, and what it generates."""
    qwen.torch_chunk_gated_delta_rule, qwen.torch_recurrent_gated_delta_rule = chunked, by_token
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 4, "mlp_only_layers": [0, 1, 2, 3]}  # Three linear, then attention. No experts.
    with torch.device(DEVICE):
        config = qwen.Qwen3NextConfig(vocab_size=WORDS, hidden_size=options.hidden, **layers)
        model, text = qwen.Qwen3NextForCausalLM(config), torch.randint(WORDS, (PERIOD,)).repeat(options.length)
    optimiser, losses, seconds = torch.optim.AdamW(model.parameters(), 2e-5, fused=True), [], []
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda", cache_enabled=False):
        for step in range(options.steps):
            tokens, started = text[None, step : step + options.length], time.perf_counter()
            loss = model(tokens, labels=tokens, use_cache=False).loss
            with torch.autocast(DEVICE, enabled=False):
                loss.backward()
                optimiser.step()
                optimiser.zero_grad()
            losses.append(loss.item())
            seconds.append(time.perf_counter() - started)
        made = model.eval().generate(tokens[:, :PERIOD], max_new_tokens=GENERATED, do_sample=False)
    return losses, 1e3 * statistics.median(seconds), made[0, -GENERATED:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, value in {"steps": 20, "length": 4096, "hidden": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=value, help=f"default {value}")
    parser.add_argument("--tuning", type=Path, metavar="FOLDER", help="keeps fla's best configurations for a later run")
    options = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for every length.
    own = qwen.torch_chunk_gated_delta_rule, qwen.torch_recurrent_gated_delta_rule
    paths = {
        "PyTorch": [*map(inspect.unwrap, own)],  # As they are, they call fla if it is installed.
        "gdn_ref": [gdn_ref.chunk_gated_delta_rule, gdn_ref.fused_recurrent_gated_delta_rule],
    }
    if from_fla("chunk", "gated_delta_rule"):
        paths["fla"] = list(own)
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "Interpreted on the CPU")
    first = None
    for name, functions in paths.items():
        with tuned(options.tuning, f"qwen_{name}_{options.length}"):
            losses, milliseconds, made = found = train(options, *functions)
        first = first or found
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, first[0], strict=True))
        print(
            f"{name}: the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}, within {gap:.4f} of PyTorch's.",
            f"A step takes {milliseconds:.1f} ms. {int((made == first[2]).sum())} of {GENERATED} tokens are the same.",
            flush=True,
        )


if __name__ == "__main__":
    main()
