"""Train a model against the contract with TRL's GRPO, and evaluate it now and then on the test and gold splits.

The policy takes the first GPU, or one for each rank under torchrun. The judges take the rest.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

from kernel_contract import WandbLog, list_tasks
from kernel_contract.trainers import dataset
from kernel_contract.trainers.trl import ContractReward
from kernel_contract.verifier import machine


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen2.5-Coder-7B-Instruct", help="a hub id or a folder")
    parser.add_argument("--out", type=Path, required=True, help="for checkpoints. The same command resumes")
    parser.add_argument("--tasks", nargs="+", help="ids, files, folders or packages. Their train split is used")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--generations", type=int, default=8, help="samples for each prompt")
    parser.add_argument("--prompts", type=int, default=4, help="for each step and rank")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--lora-rank", type=int, default=32, help="0 trains every weight")
    parser.add_argument("--vllm", choices=["colocate", "server"], help="generate with vLLM")
    parser.add_argument("--judge-device", help="such as cuda:2,3. Needed if a vLLM server has one of the other GPUs")
    parser.add_argument("--judge-url", help="use a `kcontract serve` instead")
    parser.add_argument("--eval-every", type=int, default=50, help="steps. 0 never evaluates")
    parser.add_argument("--eval-tasks", nargs="+", help="the built-in test and gold splits by default")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--wandb", metavar="PROJECT")
    parser.add_argument("--config", type=json.loads, default={}, help="more arguments of GRPOConfig, as JSON")
    options = parser.parse_args(arguments)
    if options.vllm == "server" and not (options.judge_device or options.judge_url):
        parser.error("with --vllm server, name the judges' GPUs with --judge-device, or give --judge-url")
    return options


def judges(options: argparse.Namespace, gpus: list[int]) -> dict[str, Any]:
    if options.judge_url or options.judge_device:
        return {"url": options.judge_url} if options.judge_url else {"device": options.judge_device}
    if spare := gpus[int(os.environ.get("LOCAL_WORLD_SIZE", 1)) :]:
        return {"device": f"cuda:{','.join(map(str, spare))}"}
    if not gpus:
        return {}
    print("The policy and the judges share a GPU, which would spoil timing, so speed earns nothing.")
    return {"baseline": "none", "jobs": 2}


def train(options: argparse.Namespace) -> Any:
    gpus = machine.gpus("auto")
    if options.wandb:
        os.environ["WANDB_PROJECT"] = options.wandb
    reward = ContractReward(log=WandbLog(None), **judges(options, gpus))
    with reward.verifier as verifier:
        rows = dataset.training_rows(verifier, "trl", options.tasks)
        held_out = list_tasks(options.eval_tasks, split=["test", "gold"]) if options.eval_every else []
        settings = {
            "output_dir": str(options.out),
            "max_steps": options.steps,
            "learning_rate": options.learning_rate,
            "num_generations": options.generations,
            "per_device_train_batch_size": options.generations,
            "per_device_eval_batch_size": options.generations,
            "gradient_accumulation_steps": options.prompts,
            "max_completion_length": options.max_tokens,
            "eval_strategy": "steps" if held_out else "no",
            "eval_steps": options.eval_every or None,
            "save_steps": options.save_every,
            "logging_steps": 1,
            "report_to": "wandb" if options.wandb else "none",
            "bf16": bool(gpus),
            "use_cpu": not gpus,
            **({"use_vllm": True, "vllm_mode": options.vllm} if options.vllm else {}),
        }
        config = GRPOConfig(**settings | options.config)
        config._n_gpu = min(config.n_gpu, 1)  # A single process would otherwise spread over the judges' GPUs too.
        lora = LoraConfig(
            r=options.lora_rank, lora_alpha=2 * options.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        trainer = GRPOTrainer(
            model=options.model,
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_list(rows * -(-options.prompts * config.world_size // len(rows))),
            eval_dataset=Dataset.from_list(dataset.rows(verifier, "trl", held_out)) if held_out else None,
            peft_config=lora if options.lora_rank else None,
        )
        trainer.train(resume_from_checkpoint=get_last_checkpoint(str(options.out)) if options.out.is_dir() else None)
        trainer.save_model()
    return trainer


if __name__ == "__main__":
    train(parse(None))
