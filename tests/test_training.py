"""`kcontract train` on episodes with tools, and the seeds of groups."""

import json
import os
import subprocess
import sys

import httpx
import pytest
import torch
from offline_wandb import history, offline, table  # noqa: F401
from sources import RELU, elementwise

from kernel_contract.core.cache_folder import cache_folder
from kernel_contract.core.candidate import digest_of
from kernel_contract.trainers import grpo
from kernel_contract.verifier.seeds import group_seed

WRONG, BROKEN = elementwise("x"), "def broken(:\n"


def call(tool, code):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': {'code': code}})}\n</tool_call>"


def byte_tokenizer():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    by_byte = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    by_byte.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_byte, eos_token="<|im_end|>", pad_token="<|im_end|>"
    )


def with_tools(tokenizer):
    tokenizer.chat_template = pytest.importorskip("trl.chat_template_utils").qwen2_5_chat_template
    return tokenizer


def trained(kcontract, folder, relu, *flags):
    """Two steps from the model in `folder`. Gives the figures of each."""
    (template := folder / "template.j2").write_text("{{ source }}")
    flags = *flags, "--prompt-template", template, "--prompts", 1, "--steps", 2, "--eval-every", 0, "--lora-rank", 2
    kcontract("train", "--model", folder, "--out", folder / "out", "--tasks", relu, "--judge-device", "auto", *flags)
    steps = json.loads((folder / "out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert len(steps) == 2 and any(step["grad_norm"] > 0 for step in steps)
    return steps


@pytest.mark.usefixtures("offline")
@pytest.mark.slow
def test_grpo_takes_steps_on_episodes_with_tools(kcontract, relu, tmp_path):
    transformers, tokenizer = pytest.importorskip("transformers"), byte_tokenizer()
    tokenizer.add_tokens([call("check_kernel", WRONG), call("check_kernel", BROKEN), call("submit_kernel", BROKEN)])
    with_tools(tokenizer).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    only_calls = json.dumps({"generation_kwargs": {"suppress_tokens": list(range(tokenizer.vocab_size))}})
    flags = "--budget", 2, "--generations", 8, "--max-tokens", 1500, "--config", only_calls
    first, _ = trained(kcontract, tmp_path, relu, *flags, "--wandb", "p")
    assert 0 < first["reward"] < 0.1 and first["contract/train/gate_failure/CMP-01"] == pytest.approx(
        10 * first["reward"]
    )
    assert first["contract/train/turn1/outcome/wrong"] > 0 and "contract/train/turn2/gate_failure/CMP-01" in first
    sys.modules["wandb"].finish()
    point = next(row for row in history(tmp_path) if "samples" in row)
    assert (point["samples"], point["groups/count"], first["contract/train/groups/no_spread"]) == (8, 1, 0)
    assert point["train/turn1/outcome/wrong"] == pytest.approx(first["contract/train/turn1/outcome/wrong"])
    assert any(row["code"] == WRONG and "should be" in row["counterexample"] for row in table(tmp_path, "failures"))
    refusal = kcontract("train", "--model", tmp_path, "--out", tmp_path / "out", "--judge-device", "auto", status=2)
    assert "was started with" in refusal.stderr


def teach(model, tokenizer, tools, episodes, top=6, steps=40):
    """Only its top layers learn, so those below run once."""
    layers, lessons = model.model.layers, []
    for said in episodes:
        messages = [{"role": role, "content": text} for role, text in said]
        ids = tokenizer.apply_chat_template(messages, tools=tools, return_tensors="pt")["input_ids"].to(model.device)
        start = len(tokenizer.apply_chat_template(messages[:1], tools=tools)["input_ids"])
        with torch.no_grad():
            lessons.append((model.model(ids, output_hidden_states=True).hidden_states[-top - 1], ids[0, start + 1 :]))
    model.requires_grad_(False)
    model.model.layers = layers[-top:].requires_grad_(True)
    optimiser = torch.optim.AdamW(model.model.layers.parameters(), lr=2e-3, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, steps)
    for _ in range(steps):
        for hidden, wanted in lessons:
            logits = model(inputs_embeds=hidden, use_cache=False, logits_to_keep=len(wanted) + 1).logits[0, :-1]
            torch.nn.functional.cross_entropy(logits, wanted, reduction="sum").backward()  # So both are as likely.
        optimiser.step(), schedule.step(), optimiser.zero_grad()
    model.model.layers = layers


@pytest.mark.slow
def test_a_real_model_takes_steps_on_episodes_with_tools(kcontract, relu, tmp_path):
    """It is too small to call a tool unaided, so it is first taught one episode, with two endings."""
    transformers, name = (
        pytest.importorskip("transformers"),
        os.environ.get("SMALL_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    )
    try:
        tokenizer = with_tools(transformers.AutoTokenizer.from_pretrained(name))
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    from kernel_contract.trainers.trl import ContractEnvironment

    rollout, short = ContractEnvironment(budget=2), "import torch\nclass ModelNew(torch.nn.Module): pass"
    prompt = RELU.strip() + rollout.reset(reference=RELU, prompt=[{"content": "given"}])
    tools = [rollout.check_kernel, rollout.profile_kernel, rollout.submit_kernel]
    checked = rollout.attempt.check(short, profiled=False)
    opening = [("user", prompt), ("assistant", call("check_kernel", short)), ("tool", checked)]
    closing = [("tool", "Submitted."), ("assistant", "Done.")]
    episodes = [[*opening, ("assistant", call("submit_kernel", ending)), *closing] for ending in (WRONG, BROKEN)]
    teach(model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, tools, episodes)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)

    steps = trained(kcontract, tmp_path, relu, "--budget", 2, "--generations", 4, "--max-tokens", 600)
    assert all(step["contract/train/turn1/outcome/error"] > 0 and step["tools/call_frequency"] > 1 for step in steps)
    assert any(step["contract/train/gate_failure/CMP-01"] > 0 for step in steps)


def test_the_policy_stays_on_its_gpu_in_bf16_and_waits_for_slow_rewards():
    options = grpo.parse(["--out", "o", "--config", '{"model_init_kwargs": {"revision": "r"}}'])
    found = grpo.settings(options, on_gpu=True, evaluates=False)
    assert found["model_init_kwargs"] == {"dtype": "bfloat16", "device_map": None, "revision": "r"}
    assert found["ddp_timeout"] > 3600 and grpo.judges(options, [0, 1, 2]) == {"device": "cuda:1,2"}


def test_a_tasks_seed_is_shared_by_processes_and_changes_only_in_a_pause(monkeypatch):
    source = f"{RELU}# For its seed.\n"
    path, seed = cache_folder() / "seeds" / digest_of(source), group_seed(source)
    ask = f"from kernel_contract.verifier.seeds import group_seed; print(group_seed({source!r}))"
    assert int(subprocess.check_output([sys.executable, "-c", ask])) == seed != group_seed(RELU)
    os.utime(path, (0, 0))
    assert {group_seed(source) for _ in range(200)} == {seed}
    os.utime(path, (0, 0))
    assert group_seed(source) != seed
    assert len({group_seed(source) for _ in range(5000)}) == 2
    monkeypatch.setenv("KCONTRACT_CACHE", os.devnull)
    assert group_seed(source) == group_seed(source) != group_seed(RELU)


@pytest.mark.slow
def test_the_seeds_of_old_tasks_are_removed(monkeypatch, tmp_path):
    monkeypatch.setenv("KCONTRACT_CACHE", str(tmp_path))
    monkeypatch.setattr("kernel_contract.verifier.seeds._MOST_TASKS", 50)
    seeds = [group_seed(f"task {number}") for number in range(3000)]
    assert len(list((cache_folder() / "seeds").iterdir())) < 1500 and group_seed("task 2999") == seeds[-1]
