"""verl, verifiers and vllm pin libraries of their own, so their tests run only where they are installed."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet
import pytest
import torch
from sources import RELU, elementwise, problem

from kernel_contract.core.errors import Unscorable
from kernel_contract.trainers.trl import ContractReward
from kernel_contract.trainers.verl import compute_score

WRONG, BROKEN = elementwise("x"), "def broken(:\n"
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(autouse=True)
def fresh_shared_verifiers(monkeypatch):
    monkeypatch.setattr("kernel_contract.trainers.judging._shared", {})


def tokenizer_of(*words):
    """Each word is a whole reply."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    whole = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(["<end>", "?", *words])}, "?"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=whole, eos_token="<end>", pad_token="<end>", chat_template=TEMPLATE
    )


@pytest.mark.parametrize("trainer", ["trl", "verl", "verifiers"])
def test_export_holds_the_prompt_and_the_source_and_never_gold(trainer, kcontract, relu, write, tmp_path):
    kcontract("export", relu, "gdn2_backward", "argmax", "--trainer", trainer, "--out", tmp_path / "d.parquet")
    (row,) = pyarrow.parquet.read_table(tmp_path / "d.parquet").to_pylist()
    assert RELU.strip() in row["prompt"][0]["content"]
    assert (row["reward_model"]["ground_truth"] if trainer == "verl" else row["reference"]) == RELU
    relabelled = write(problem("x", top='rows, cols = 8, 512\ncontract = {"family": "gated_recurrence"}'))
    for flags in (["--split", "gold"], [relabelled]):
        refusal = kcontract("export", *flags, "--trainer", trainer, "--out", tmp_path / "gold.jsonl", status=2)
        assert "never exported" in refusal.stderr and not (tmp_path / "gold.jsonl").exists()


def test_an_unscored_sample_is_retried_and_then_masked(borrowed, monkeypatch):
    call, faults = borrowed.run, {"flaky": 2, "hopeless": 9}

    def faulty(job):
        faults[job.reply] = faults.get(job.reply, 0) - 1
        if faults[job.reply] >= 0:
            raise Unscorable("injected")
        return call(job)

    monkeypatch.setattr(borrowed, "run", faulty)
    metrics, replies = {}, ["flaky", "hopeless", [{"role": "assistant", "content": WRONG}]]
    with pytest.warns(UserWarning, match="injected"):
        assert ContractReward()([""] * 3, replies, reference=[RELU] * 3, log_metric=metrics.__setitem__) == [
            0,
            None,
            0.1,
        ]
        assert (metrics["contract/train/gate_failure/CMP-01"], metrics["contract/train/outcome/unscored"]) == (
            0.5,
            1 / 3,
        )

        source = f"{RELU}# For this test alone.\n"
        with ThreadPoolExecutor(4) as threads:
            scored = list(threads.map(lambda reply: compute_score("", reply, source), [WRONG] * 4))
        masked = compute_score("", "hopeless", source)
    assert masked.keys() == scored[0].keys() and (masked["scored"], masked["score"]) == (0, pytest.approx(0.1))
    assert scored[0]["fails_CMP-01"] == 1 and borrowed.judged.count(WRONG) == 2


def test_grpo_takes_steps_evaluates_and_resumes(borrowed, relu, write, tmp_path):
    pytest.importorskip("trl")
    import train_grpo
    import transformers

    tokenizer = tokenizer_of(WRONG, BROKEN)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4, **sizes)).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    held_out = [write(f"{RELU}contract = {{'split': '{split}'}}") for split in ("test", "gold")]
    flags = ["--model", tmp_path / "start", "--out", tmp_path / "out", "--tasks", relu, "--eval-tasks", *held_out]
    flags += ["--max-tokens", 1, "--prompts", 1, "--generations", 16, "--lora-rank", 2, "--learning-rate", 0.1]
    flags += ["--eval-every", 2, "--save-every", 2, "--judge-device", "auto"]

    trainer = train_grpo.train(train_grpo.parse([*map(str, flags), "--steps", "2"]))
    logged = {name: value for entry in trainer.state.log_history for name, value in entry.items()}
    assert trainer.state.global_step == 2 and 0 < logged["rewards/kernel_contract/mean"] < 0.1
    assert logged["contract/train/gate_failure/CMP-01"] == pytest.approx(10 * logged["reward"], rel=1e-3)
    assert {f"eval_contract/{split}/accepted/contract" for split in ("test", "gold")} <= logged.keys()
    assert any(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
    resumed = train_grpo.train(train_grpo.parse([*map(str, flags), "--steps", "3", "--eval-every", "0"]))
    assert resumed.state.log_history[0] == trainer.state.log_history[0] and resumed.state.global_step == 3


def test_verl_loads_the_dataset_and_the_hook_and_calls_it(kcontract, relu, tmp_path):
    verl = pytest.importorskip("verl")
    from hydra import compose, initialize_config_module
    from verl.trainer.ppo.reward import load_reward_manager
    from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn

    kcontract("export", relu, "--trainer", "verl", "--out", tmp_path / "train.parquet")
    with initialize_config_module("verl.trainer.config", version_base=None):
        hook = "reward.custom_reward_function"
        overrides = [f"{hook}.path=pkg://kernel_contract.trainers.verl", f"+{hook}.reward_kwargs.reward.wrong=0.05"]
        config = compose("ppo_trainer", [*overrides, f"+data.cache_dir={tmp_path}"])
    tokenizer = tokenizer_of(WRONG, elementwise())
    row = RLHFDataset(str(tmp_path / "train.parquet"), tokenizer, config.data)[0]

    async def score():
        manager = load_reward_manager(config, tokenizer)
        rollouts = [row | {"responses": torch.tensor([n]), "attention_mask": torch.ones(2).long()} for n in (2, 3)]
        return await asyncio.gather(
            *(manager.run_single(verl.DataProto.from_single_dict(collate_fn([r]))) for r in rollouts)
        )

    wrong, right = asyncio.run(score())
    assert (wrong["reward_score"], right["reward_extra_info"]["acc"]) == (0.05, 1)


def test_verifiers_loads_the_taskset_and_scores_with_it(kcontract, relu, tmp_path):
    vf = pytest.importorskip("verifiers.v1")
    from verifiers.v1.errors import TaskError
    from verifiers.v1.utils import loaders

    name, path = "kernel-contract-taskset", tmp_path / "train.jsonl"
    assert not loaders.harness_class(loaders.default_harness_id(name)).EXECUTES_CODE
    kcontract("export", relu, "--trainer", "verifiers", "--out", path)
    path.write_text(path.read_text() + json.dumps(json.loads(path.read_text()) | {"reference": BROKEN}))
    config = loaders.taskset_config_type(name)
    task, broken = loaders.load_taskset(config(id=name, dataset=path))
    assert [each.data.prompt for each in loaders.load_taskset(config(id=name, tasks=[relu]))] == [task.data.prompt]

    def score(task):
        trace = vf.Trace.model_construct(root_reply=WRONG)
        asyncio.run(task.score(trace))
        return trace

    assert (score(task).reward, score(task).metrics["gate_failure/CMP-01"]) == (0.1, 1)
    with pytest.raises(TaskError, match="unscored"), pytest.warns(UserWarning):
        score(broken)
