"""What does each reward teach? Warm-start a tiny policy on right and subtly wrong kernels, then run GRPO under each.

The policy is a two-layer transformer, trained from scratch, whose tokens are whole lines of code and whose prompt is a
task's name. It can recombine the lines that it has seen, and write no others. Every reward is the real verifier's.
"""

import argparse
import ast
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from mutants import mutants
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from kernel_contract import RemoteVerifier, Verdict
from kernel_contract.tasks.catalog import SOLUTIONS

TASKS = ("bias_gelu", "causal_softmax", "row_max", "add_rms_norm")
RIGHT_SHARE, WARM_STEPS, GROUP, FRESH, EVERY, MOST_LINES = 0.25, 600, 16, 32, 4, 32
REWARDS = {"loose": lambda verdict: float(bool(verdict.loose_pass)), "contract": lambda verdict: verdict.reward}


def corpus() -> dict[str, list[list[str]]]:
    """For each task, the lines of its solution and then of each mechanically seeded fault."""
    found = {}
    for task in TASKS:
        right = ast.unparse(ast.Module(ast.parse((SOLUTIONS / f"{task}.py").read_text()).body[1:], []))
        sources = [right, *(mutant.source for mutant in mutants(task, right, 0))]
        found[task] = [[f"{line}\n" for line in source.splitlines() if line] for source in sources]
    return found


def line_tokenizer() -> Any:
    lines = sorted({line for kernels in corpus().values() for kernel in kernels for line in kernel})
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<pad>", "<end>", *TASKS, *lines])}, "<pad>"))
    words.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", clean_up_tokenization_spaces=False
    )


def warm_start(seed: int, folder: Path) -> None:
    torch.manual_seed(seed)
    tokenizer, rows, weights = line_tokenizer(), [], []
    for task, kernels in corpus().items():
        rows += [torch.tensor(tokenizer.convert_tokens_to_ids([task, *kernel, "<end>"])) for kernel in kernels]
        weights += [RIGHT_SHARE] + [(1 - RIGHT_SHARE) / (len(kernels) - 1)] * (len(kernels) - 1)
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    sizes = {"n_positions": MOST_LINES + 1, "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": len(tokenizer)}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **ids, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.01, WARM_STEPS)
    for _ in range(WARM_STEPS):
        losses = torch.nn.functional.cross_entropy(
            model(tokens[:, :-1]).logits.mT, tokens[:, 1:], ignore_index=0, reduction="none"
        )
        optimiser.zero_grad()
        (losses.sum(1) @ torch.tensor(weights)).backward()
        optimiser.step()
        schedule.step()
    model.save_pretrained(folder)


def reinforce(url: str, reward: str, seed: int, steps: int) -> list[dict[str, Any]]:
    """Every few steps, how fresh samples fare."""
    torch.set_num_threads(1)
    verifier, tokenizer, points = RemoteVerifier(url), line_tokenizer(), []

    def judge(tasks: list[str], kernels: list[str]) -> list[Verdict]:
        return verifier.verify_batch(tasks, kernels, seed=0)  # One seed, so the server judges each kernel once.

    def score(prompts: list[str], completions: list[str], **columns: Any) -> list[float | None]:
        return [None if v.reward is None else REWARDS[reward](v) for v in judge(prompts, completions)]

    def measure(model: Any, step: int) -> None:
        tasks = list(TASKS) * FRESH
        prompts = torch.tensor(tokenizer.convert_tokens_to_ids(tasks))[:, None]
        drawn = model.generate(prompts, do_sample=True, top_k=0, max_new_tokens=MOST_LINES, use_cache=True)
        verdicts = judge(tasks, tokenizer.batch_decode(drawn[:, 1:], skip_special_tokens=True))
        shares = {
            "contract": fmean(verdict.outcome == "pass" for verdict in verdicts),
            "loose": fmean(bool(verdict.loose_pass) for verdict in verdicts),
            "unscored": fmean(verdict.outcome == "unscored" for verdict in verdicts),
        }
        points.append({"reward": reward, "seed": seed, "step": step, **shares})
        print(json.dumps(points[-1]), flush=True)

    class Measure(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            if state.global_step % EVERY == 0:
                measure(more["model"], state.global_step)

    with tempfile.TemporaryDirectory() as folder:
        warm_start(seed, Path(folder))  # The same checkpoint for both rewards, since it depends on the seed alone.
        config = GRPOConfig(
            output_dir=folder,
            seed=seed,
            max_steps=steps,
            learning_rate=1e-4,
            lr_scheduler_type="constant",
            num_generations=GROUP,
            per_device_train_batch_size=GROUP * len(TASKS),
            max_completion_length=MOST_LINES,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        prompts = Dataset.from_dict({"prompt": list(TASKS)})
        trainer = GRPOTrainer(folder, score, config, prompts, processing_class=tokenizer, callbacks=[Measure()])
        trainer.remove_callback(PrinterCallback)
        measure(trainer.model, 0)
        trainer.train()
    return points


def plot(points: list[dict[str, Any]], path: Path) -> None:
    figure, panels = import_module("matplotlib.pyplot").subplots(
        1, 2, figsize=(9, 3.4), sharey=True, layout="constrained"
    )
    for axes, share, title in zip(panels, ("contract", "loose"), ("Pass the contract", "Pass allclose"), strict=True):
        for reward, colour in zip(REWARDS, ("tab:orange", "tab:blue"), strict=True):
            for seed in sorted({point["seed"] for point in points}):
                run = [(p["step"], 100 * p[share]) for p in points if (p["reward"], p["seed"]) == (reward, seed)]
                axes.plot(*zip(*run, strict=True), color=colour, label=None if seed else f"{reward} reward")
        axes.set(title=title, xlabel="GRPO step", ylim=(0, 102))
    panels[0].set_ylabel("Fresh samples, %")
    panels[1].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8910", help="of `kcontract serve --baseline none`")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=6, help="runs at once")
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as processes:
        runs = [
            processes.submit(reinforce, options.url, reward, seed, options.steps)
            for seed in range(options.seeds)
            for reward in REWARDS
        ]
        points = [point for run in runs for point in run.result()]
    if options.plot:
        plot(points, options.plot)


if __name__ == "__main__":
    main()
