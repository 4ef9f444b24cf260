"""verl, verifiers and vllm pin libraries of their own, so their tests run only where they are installed."""

import asyncio
import json
import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import torch
from endpoint import fails, scripted
from offline_wandb import history, offline, table  # noqa: F401
from records import entry
from sources import RELU, elementwise, problem

from kernel_contract import KernelContractEnv
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.jobs import Verify
from kernel_contract.env.episode import Episode, Rules
from kernel_contract.tracking.breakdown import breakdown
from kernel_contract.trainers.rollout import Rollout
from kernel_contract.trainers.trl import ContractReward
from kernel_contract.trainers.verl import compute_score

WRONG, BROKEN, RIGHT = elementwise("x"), "def broken(:\n", elementwise()
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
)
MANUAL = (Path(__file__).parents[1] / "docs/training.md").read_text()


@pytest.fixture(autouse=True)
def fresh_shared_verifiers(monkeypatch):
    monkeypatch.setattr("kernel_contract.trainers.judging._shared", {})


@pytest.fixture
def asked(borrowed, monkeypatch):
    """The seed and thread of each judging. The reply "hopeless" is never scored, and "flaky" on its third try."""
    call, seen = borrowed.run, []

    def run(job):
        if isinstance(job, Verify):
            seen.append(SimpleNamespace(reply=job.reply, seed=job.seed, thread=threading.current_thread()))
            if job.reply == "hopeless" or (job.reply == "flaky" and sum(each.reply == "flaky" for each in seen) < 3):
                raise Unscorable("injected")
        return call(job)

    monkeypatch.setattr(borrowed, "run", run)
    return seen


@pytest.fixture
def own_prompt(write, tmp_path):
    """Flags for a system prompt and one example."""
    (tmp_path / "system.txt").write_text("Be brief.")
    (tmp_path / "shots.json").write_text(json.dumps([{"task": write(problem("x * 2")), "completion": "A shot."}]))
    return ["--system-prompt", tmp_path / "system.txt", "--examples", tmp_path / "shots.json"]


def played(task, replies, **rules):
    """The environment's feedback and reward for each reply, and its best reward."""
    with KernelContractEnv([task], **rules) as env:
        env.reset(seed=0)
        steps = [env.step(reply) for reply in replies]
    return [step[0] for step in steps], [step[1] for step in steps], steps[-1][4]["best_reward"]


def without_numbers(text):
    """They vary with the seed."""
    return re.sub(r"-?\d[\d.,e+-]*", "", text)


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


def test_a_rows_labels_come_before_its_tasks(borrowed):
    figures, columns = {}, {"split": ["train", "test"], "task": ["level3/x", "level1/y"], "family": ["own", None]}
    ContractReward()([""] * 2, ["a", "b"], reference=[RELU] * 2, log_metric=figures.__setitem__, **columns)
    slices = "train/level3", "train/family/own", "test/level1", "test/family/activation"
    assert {f"contract/{name}/reward_mean" for name in slices} <= figures.keys()
    assert not [name for name in figures if "gate_failure" in name or "groups" in name]


def test_a_rollout_counts_the_time_of_a_repeated_pass_once(relu):
    passed = entry("pass", seconds=3, queue_seconds=1)
    rollout = Rollout(Episode(SimpleNamespace(verify=lambda *_, seed: passed), relu, 0, Rules(2, stop_on_pass=False)))
    figures = [breakdown([asyncio.run(rollout.step(RIGHT)).verdict]) for _ in range(2)]
    assert [each.get("judge/seconds_mean") for each in figures] == [3, None]


def test_a_rollout_retries_off_the_event_loop_and_is_paid_its_best_unless_unscored(asked, relu):
    async def play(*replies):
        rollout = await Rollout.start({}, relu, Rules(3))
        for reply in replies:
            assert not rollout.over
            await rollout.step(reply)
        return rollout.over, rollout.verdict.reward

    assert asyncio.run(play("flaky", WRONG, BROKEN)) == (True, 0.1)
    with pytest.warns(UserWarning, match="injected"):
        assert asyncio.run(play(WRONG, "hopeless")) == (True, None)
    assert len({each.seed for each in asked}) == 1 and threading.main_thread() not in {each.thread for each in asked}


@pytest.mark.usefixtures("offline")
def test_grpo_takes_steps_evaluates_and_resumes(borrowed, relu, write, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    import datasets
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

    trainer = train_grpo.train(train_grpo.parse([*map(str, flags), "--steps", "2", "--wandb", "p"]))
    # Two batches that name no split, and a gate that runs in only one of them.
    answers, prompt = iter([WRONG] * 16 + [BROKEN] * 16), [{"role": "user", "content": "?"}]
    with monkeypatch.context() as patch:
        patch.setattr("kernel_contract.trainers.trl._text", lambda _: next(answers))
        evaluated = trainer.evaluate(datasets.Dataset.from_list([{"prompt": prompt, "task": relu}] * 2))
    shares = {name.removeprefix("eval_contract/train/"): x for name, x in evaluated.items() if "/gate_failure" in name}
    assert shares == {"gate_failure/CMP-01": 0.5, "gate_failure_when_run/CMP-01": 1}
    sys.modules["wandb"].finish()
    points, (task,) = history(tmp_path), table(tmp_path, "tasks")
    assert (task["task"], task["count"], max(point.get("samples", 0) for point in points)) == (relu, 32, 32)
    assert {row["code"] for row in table(tmp_path, "failures")} >= {WRONG, BROKEN}
    keys = {name for point in points for name in point}
    assert {"train/contract/train/groups/no_spread", "eval/contract/gold/family/activation/reward_mean"} <= keys
    assert "train/contract/train/judge/queue_seconds_mean" in keys and not [name for name in keys if "EXC-01" in name]
    logged = {name: value for step in trainer.state.log_history for name, value in step.items()}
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


@pytest.fixture
def verl_rollouts(kcontract, relu, own_prompt, tmp_path, monkeypatch):
    """Runs verl's own worker on the manual's recipes, with a rollout for each list of replies. A token is a byte."""
    verl = pytest.importorskip("verl")
    import tokenizers
    import transformers
    import yaml
    from hydra import compose, initialize_config_module
    from verl.experimental.agent_loop import AgentLoopWorker
    from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
    from verl.workers.rollout.replica import TokenOutput

    monkeypatch.chdir(tmp_path)
    kcontract("export", relu, "--trainer", "verl", "--out", "train.parquet", *own_prompt)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    by_byte = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_byte, eos_token="<end>", pad_token="<end>", chat_template=CHAT
    )
    tokenizer.save_pretrained("model")
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained("model")
    section = MANUAL[MANUAL.index("## verl") : MANUAL.index("## verifiers")]
    flags = re.findall(r"(?<= )\+?[a-z_]+(?:\.\w+)+=[^\s`]+", section)
    (loop,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])

    def run(*scripts, limit=8192, logprobs=True, **options):
        Path("loop.yaml").write_text(json.dumps([loop | {"verifier": {}} | options]))
        ours = ["actor_rollout_ref.model.path=model", f"actor_rollout_ref.rollout.calculate_log_probs={logprobs}"]
        ours += ["data.max_prompt_length=16384", f"data.max_response_length={limit}", f"+data.cache_dir={tmp_path}"]
        with initialize_config_module("verl.trainer.config", version_base=None):
            config = compose("ppo_trainer", [*flags, *ours])
        unused, prompts = list(scripts), {}

        async def generate(request_id, *, prompt_ids, sampling_params):
            script, seen = prompts.get(request_id) or prompts.setdefault(request_id, (unused.pop(0), []))
            ids = tokenizer.encode(f"{script[len(seen)]}<end>")[: sampling_params["max_tokens"]]
            seen.append(tokenizer.decode(prompt_ids))
            weights = dict.fromkeys(("min_global_steps", "max_global_steps"), len(seen))
            return TokenOutput(token_ids=ids, log_probs=[-1.0] * len(ids) if logprobs else None, extra_fields=weights)

        async def roll():
            row = RLHFDataset("train.parquet", tokenizer, config.data)[0]
            batch = verl.DataProto.from_single_dict(collate_fn([row] * len(scripts)))
            return await AgentLoopWorker(config, SimpleNamespace(generate=generate)).generate_sequences(batch)

        batch = asyncio.run(roll())
        texts = [tokenizer.decode(ids) for ids in batch.batch["responses"]]
        rows = []
        for script, seen in prompts.values():  # Rollouts reach the model in any order.
            (row,) = [batch[n] for n, text in enumerate(texts) if text.startswith(f"{script[0]}<end>"[:limit])]
            learnt = tokenizer.decode(row.batch["responses"][row.batch["response_mask"].bool()])
            reward = row.batch["rm_scores"].sum().item()
            rows.append(
                SimpleNamespace(**row.batch, info=row.non_tensor_batch, seen=seen, learnt=learnt, reward=reward)
            )
        return rows, batch

    return run


def test_verl_plays_episodes_and_learns_only_from_scored_replies(verl_rollouts, asked, relu):
    from verl.trainer.ppo.metric_utils import process_validation_metrics

    scripts = [WRONG, BROKEN, RIGHT], [BROKEN, WRONG, BROKEN, BROKEN], ["No code.", "hopeless"]
    with pytest.warns(UserWarning, match="injected"):
        (repaired, stuck, unscored), batch = verl_rollouts(*scripts)
    assert len({each.seed for each in asked}) == 1 and threading.main_thread() not in {each.thread for each in asked}
    for rollout, replies in zip((repaired, stuck), scripts, strict=False):
        feedback, _, best = played(relu, replies, max_turns=4)
        assert rollout.reward == pytest.approx(best) and rollout.learnt == "".join(f"{r}<end>" for r in replies)
        assert torch.equal(rollout.rollout_log_probs, -rollout.response_mask.float())
        turns = "".join(f"{r}<end><user>{f}<end><assistant>" for r, f in zip(replies[:-1], feedback, strict=False))
        assert without_numbers(rollout.seen[-1]) == without_numbers(rollout.seen[0] + turns)
    assert repaired.reward > stuck.reward > 0 and (unscored.learnt, unscored.info["scored"]) == ("", 0)
    assert re.fullmatch(
        r"<system>Be brief.<end><user>.*<assistant>A shot.<end><user>.*<assistant>", stuck.seen[0], re.S
    )
    assert (repaired.info["min_global_steps"], repaired.info["max_global_steps"]) == (1, 3)

    reported = {name: list(batch.non_tensor_batch[name]) for name in batch.meta_info["reward_extra_keys"]}
    metrics = process_validation_metrics(["test"] * 3, ["a", "b", "c"], reported)["test"]
    names = "turn1/fails_CMP-01", "turn3/acc", "turn4/acc", "turns"
    assert [metrics[name]["mean@1"] for name in names] == pytest.approx([1 / 3, 1 / 2, 0, 3])


def test_verl_goes_on_after_a_pass_and_stops_when_tokens_run_out(verl_rollouts, relu):
    rules = {"max_turns": 2, "stop_on_pass": False}
    (rollout,), _ = verl_rollouts([RIGHT, WRONG], logprobs=False, **rules)
    assert rollout.reward == pytest.approx(played(relu, [RIGHT, WRONG], **rules)[2])
    assert "Now make it faster" in rollout.seen[1] and (rollout.info["acc"], rollout.info["turn2/acc"]) == (1, 0)

    (rollout,), _ = verl_rollouts([WRONG, RIGHT], limit=len(WRONG) + 9, verifier={"reward": {"wrong": 0.05}})
    assert (rollout.reward, rollout.learnt) == (pytest.approx(0.05), f"{WRONG}<end>")
    (rollout,), _ = verl_rollouts([BROKEN, RIGHT], limit=200)
    assert rollout.reward == 0 and rollout.info["turns"] == 2 and rollout.response_mask[-1] == 1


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


@pytest.fixture
def vf_eval(kcontract, relu, own_prompt, tmp_path, monkeypatch):
    """Runs the library's own command and harness, with a rollout for each list of replies."""
    pytest.importorskip("verifiers.v1")
    from verifiers.v1.cli.eval import main

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if not shutil.which("uv"):
        pytest.skip("the harness would download uv")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setattr(sys, "argv", ["vf-eval"])
    monkeypatch.setattr(main, "install_interrupt", lambda: None)
    episodes, run_eval = [], main.run_eval

    async def keep(config):
        episodes[:] = await run_eval(config)
        return []

    monkeypatch.setattr(main, "run_eval", keep)
    kcontract("export", relu, "--trainer", "verifiers", "--out", tmp_path / "train.jsonl", *own_prompt)

    def run(*scripts, flags=()):
        replies = iter([reply for script in scripts for reply in script])

        def streamed(request):
            if not isinstance(reply := next(replies), str):
                return reply
            choice = {"index": 0, "finish_reason": "stop", "delta": {"role": "assistant", "content": reply}}
            chunk = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}
            return 200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()

        with scripted(streamed) as (url, requests):
            ours = f"kernel-contract-taskset --env.taskset.dataset {tmp_path}/train.jsonl -o {tmp_path} --no-rich"
            ours += f" --env.agent.runtime.type subprocess -r {len(scripts)} -c 1 --no-push"
            ours += f" --model m --client.base-url {url} --client.api-key-var NO_KEY"
            main.main([*ours.split(), *flags])
        return [trace for episode in episodes for trace in episode.traces], [each["messages"] for each in requests]

    return run


def test_verifiers_plays_episodes_and_masks_an_unscored_one(vf_eval, asked, relu, tmp_path):
    from verifiers.v1.utils import loaders

    scripts = [WRONG, BROKEN, RIGHT], [BROKEN, WRONG, BROKEN, BROKEN], [WRONG, "hopeless"]
    with pytest.warns(UserWarning, match="injected"):
        (repaired, stuck, unscored), sent = vf_eval(*scripts, flags=["--env.taskset.task.max-turns", "4"])
    assert len({each.seed for each in asked}) == 1 and threading.main_thread() not in {each.thread for each in asked}
    assert [message["role"] for message in sent[0]] == ["system", "user", "assistant", "user"]
    assert (sent[0][0]["content"], sent[0][2]["content"]) == ("Be brief.", "A shot.") and sent[2][:4] == sent[0]
    for trace, replies in zip((repaired, stuck), scripts, strict=False):
        feedback, rewards, best = played(relu, replies, max_turns=4)
        assert trace.ok and trace.reward == best and trace.num_branches == 1
        assert [trace.metrics[f"turn{n + 1}/reward_mean"] for n in range(len(replies))] == rewards
        assert [node.message.content for node in trace.nodes if node.sampled] == replies
        told = [message.content for message in trace.messages[5::2]]
        assert list(map(without_numbers, told)) == list(map(without_numbers, feedback[:-1]))
    assert (repaired.metrics["turn1/gate_failure/CMP-01"], repaired.metrics["outcome/pass"]) == (1, 1)
    assert unscored.rewards == {"contract": None} and "unscored" in unscored.last_error.message

    name, stored = "kernel-contract-taskset", stuck.model_copy(update={"rewards": {}})
    config = loaders.taskset_config_type(name)(id=name, dataset=tmp_path / "train.jsonl", task={"max_turns": 4})
    asyncio.run(next(iter(loaders.load_taskset(config))).score(stored))
    assert stored.reward == stuck.reward == 0.1


def test_verifiers_plays_one_turn_by_default_and_can_go_on_after_a_pass(vf_eval, relu):
    (single,), sent = vf_eval([WRONG])
    assert (single.reward, len(sent), len(sent[0])) == (0.1, 1, 4) and "turn1/outcome/wrong" not in single.metrics

    flags = ["--env.taskset.task.max-turns", "2", "--env.taskset.task.stop-on-pass", "false"]
    scripts = [RIGHT, WRONG], [WRONG, fails(400, "This model's maximum context length is 9")], [WRONG, fails(403)]
    (faster, too_long, refused), sent = vf_eval(*scripts, flags=flags)
    assert faster.reward == played(relu, [RIGHT, WRONG], max_turns=2, stop_on_pass=False)[2]
    assert "Now make it faster" in sent[1][-1]["content"] and faster.metrics["turn2/outcome/wrong"] == 1
    assert (too_long.ok, too_long.reward, refused.ok, refused.rewards) == (True, 0.1, False, {})
