"""The curriculum: on simulated policies, on disk, in the environment and under TRL."""

import json
import math
import pickle
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
import torch
from sources import RELU, elementwise
from test_trainers import tokenizer_of

from kernel_contract import Curriculum, KernelContractEnv, list_tasks
from kernel_contract.core.errors import BadOption
from kernel_contract.tasks.catalog import TaskInfo
from kernel_contract.trainers import dataset, drawing, grpo

ID = "kernel_contract:KernelContract-v0"
WRONG, BROKEN = elementwise("x"), "def broken(:\n"
MIXED, FLAT = [0, 1] * 4, [1] * 16


def info(name, family=None, level=None):
    return TaskInfo(str(name), "train", level, family, (), False, "")


def drawn(curriculum, count=2000, start=0):
    return [curriculum.draw(seed).id for seed in range(start, start + count)]


def stored(curriculum, folder):
    curriculum.save(folder / "stored.json")
    return json.loads((folder / "stored.json").read_text())["rewards"]


def simulate(count, *, uniform=False, labelled=True, groups=3000, seed=0):
    """The share of mixed groups of 8, and each family's draws. A mixed group teaches its task a little."""
    generator = random.Random(seed)
    tasks = [info(n, f"f{n % 10}", n // 10 % 3 + 1) for n in range(count)]
    # The log-odds of a pass fall with the level and the family.
    skill = [generator.gauss(6 - 3 * task.level - int(task.family[1:]), 2) for task in tasks]
    curriculum = Curriculum(tasks if labelled else [info(task.id) for task in tasks])
    mixed, families = 0, Counter()
    for group in range(groups):
        n = generator.randrange(count) if uniform else int(curriculum.draw(seed * groups + group).id)
        passes = [generator.random() < 1 / (1 + math.exp(-skill[n])) for _ in range(8)]
        curriculum.record(str(n), [generator.gauss(1.3, 0.01) if passed else 0.1 for passed in passes])
        teaches = len(set(passes)) > 1
        skill[n] += 0.02 * teaches
        mixed += teaches
        families[tasks[n].family] += 1
    return mixed / groups, families


@pytest.mark.parametrize(("count", "labelled", "gain"), [(60, True, 1.8), (100_000, True, 1.8), (100_000, False, 1.4)])
def test_more_groups_are_mixed_than_under_uniform_drawing(count, labelled, gain):
    share, families = simulate(count, labelled=labelled)
    assert share > gain * simulate(count, uniform=True)[0]
    assert len(families) == 10


def test_no_family_starves_and_flat_tasks_come_again():
    tasks = [info(n, "large") for n in range(5000)] + [info("solved", "small"), info("unnamed")]
    curriculum = Curriculum(tasks)
    for task in tasks:
        curriculum.record(task.id, MIXED if task.family == "large" else FLAT)
    counts = Counter(drawn(curriculum, 3000))
    assert 150 < counts["solved"] < 250 and 150 < counts["unnamed"] < 250  # 0.2 of the draws, over 3 families.


@pytest.mark.parametrize(
    ("groups", "preferred"),
    [
        ([MIXED], True),
        ([[1e-6, 2e-6] * 4], True),
        ([[-5, -9] * 4], True),
        ([[reward] for reward in MIXED], True),
        ([[0, *[1] * 63]], True),
        ([MIXED, [None, math.nan]], True),
        ([[1]], True),
        ([[1000, 1030] * 4], False),
        ([[-1.0, -1.03] * 4], False),
        ([[0] * 8], False),
        ([[1, None, math.nan, math.inf] * 2], False),
        ([[None]] * 4, False),
        ([MIXED, FLAT], False),
        ([MIXED, [None] * 16], False),
        ([FLAT, MIXED], True),
    ],
)
def test_what_is_preferred(groups, preferred):
    curriculum = Curriculum([info("this"), info("mixed")])
    curriculum.record("mixed", MIXED)
    for rewards in groups:
        curriculum.record("this", rewards)
    times = drawn(curriculum, 500).count("this")
    assert 200 < times < 300 if preferred else 0 < times < 35


def test_an_unseen_task_is_expected_to_do_as_its_cells_newest_did():
    curriculum = Curriculum(info(n, "family", n % 2) for n in range(20_000))
    for phase in range(2):
        for n in range(100 * phase, 100 * phase + 100):
            curriculum.record(str(n), MIXED if n % 2 == phase else FLAT)
        levels = Counter(int(task) % 2 for task in drawn(curriculum, start=2000 * phase) if int(task) >= 200)
        assert levels[phase] > 10 * levels[1 - phase] > 0


def test_a_large_set_does_not_drill_its_first_mixed_task():
    curriculum = Curriculum(map(info, range(20_000)))
    curriculum.record("0", MIXED)
    assert 10 < drawn(curriculum).count("0") < 60


@pytest.fixture
def taught():
    curriculum, generator = (
        Curriculum(info(f"/old/l{n % 3}/{n // 3}.py", "ab"[n % 2]) for n in range(300)),
        random.Random(0),
    )
    for seed in range(200):
        curriculum.record(curriculum.draw(-seed - 10**6).id, generator.choice([MIXED, FLAT, [None], [1 / 3]]))
    return curriculum


def test_a_loaded_or_pickled_curriculum_draws_as_the_original(taught, tmp_path):
    taught.save(path := tmp_path / "new" / "curriculum.json")
    loaded, copied = Curriculum(taught.tasks).load(path), pickle.loads(pickle.dumps(taught))
    assert drawn(loaded, 300) == drawn(copied, 300) == drawn(taught, 300) != drawn(Curriculum(taught.tasks), 300)
    assert copied.draw(-(10**6)) == taught.draw(-(10**6)) and list(path.parent.iterdir()) == [path]


def test_it_loads_after_the_folder_has_moved_and_grown(taught, tmp_path):
    before = stored(taught, tmp_path)
    gone, *kept = before
    moved = [replace(task, id=task.id.replace("/old", "a/new")) for task in taught.tasks if task.id != gone]
    curriculum = Curriculum([info("a/new/l7/1.py"), info("relu"), *reversed(moved)]).load(tmp_path / "stored.json")
    assert stored(curriculum, tmp_path) == {task.replace("/old", "a/new"): before[task] for task in kept}
    with pytest.warns(UserWarning, match="none of these tasks"):
        Curriculum([info("other")]).load(tmp_path / "stored.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"schema": 1, "rewar', "damaged"),
        (b"\xff\x00\xfe", "damaged"),
        (b"[]", "damaged"),
        (b'{"schema": 1, "rewards": {"a": ["b"]}}', "damaged"),
        (b'{"schema": 1, "rewards": {"a": [NaN]}}', "damaged"),
        (b'{"schema": 2}', "newer"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(taught, tmp_path, text, message):
    before = stored(taught, tmp_path)
    (path := tmp_path / "bad.json").write_bytes(text)
    with pytest.raises(ValueError, match=f"bad.json .*{message}"):
        taught.load(path)
    assert stored(taught, tmp_path) == before


def test_threads_lose_no_reward_and_agree_on_a_seed(tmp_path):
    curriculum, interval = Curriculum(map(info, range(20_000))), sys.getswitchinterval()

    def play(thread):
        for n in range(300):
            curriculum.record(str(n), [thread])
            yield curriculum.draw(n)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert len(set(threads.map(tuple, map(play, range(4))))) == 1
    finally:
        sys.setswitchinterval(interval)
    assert [sorted(window) for window in stored(curriculum, tmp_path).values()] == [[0, 1, 2, 3]] * 300


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Curriculum([]), "empty"),
        (lambda: Curriculum(list_tasks(split="gold")), "gold"),
        (lambda: Curriculum([info("a")], family_share=0), "family_share"),
        (lambda: Curriculum([info("a")], tolerance=math.nan), "tolerance"),
        (lambda: Curriculum([info("a")]).record("b", [1]), "not the id"),
        (lambda: KernelContractEnv(split="gold", curriculum=True), "gold"),
        (lambda: KernelContractEnv(curriculum="saved.json"), "must be"),
        (lambda: KernelContractEnv(level=1, curriculum=Curriculum([info("a")])), "its own tasks"),
        (lambda: gymnasium.make_vec(ID, 2, curriculum=True, asynchronous=True), "cannot share"),
        (lambda: drawing.refuse_gold_family(Curriculum([info("a", list_tasks(split="gold")[0].family)])), "gold"),
    ],
)
def test_misuse_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.fixture
def two(write):
    return [write(f"{RELU}contract = {{'family': '{family}'}}") for family in ("left", "right")]


def test_a_group_keeps_its_task_and_inputs_while_the_curriculum_learns(two, verifier):
    curriculum = Curriculum(list_tasks(two))
    first, second = (gymnasium.make(ID, curriculum=curriculum, verifier=verifier) for _ in range(2))

    def episode(env, seed):
        return env.reset(seed=seed)[1]["task"], env.step("")[4]["verdict"].seed

    group = {episode(env, 5) for env in (first, second) * 6}
    ((flat, _),) = group
    assert sum(first.reset(seed=seed)[1]["task"] == flat for seed in range(100, 160)) < 18


def test_without_a_curriculum_a_seed_gives_the_task_that_it_always_has(two, verifier):
    env = KernelContractEnv(two, verifier=verifier)
    assert [two.index(env.reset(seed=seed)[1]["task"]) for seed in range(8)] == [1, 0, 1, 1, 1, 1, 0, 1]
    assert env.curriculum is None


def test_an_episode_is_recorded_once_with_its_best_reward(two, relu, verifier, tmp_path):
    (broken := tmp_path / "broken.py").write_text(f"{RELU}raise RuntimeError")
    env = KernelContractEnv([two[0], broken], curriculum=True, max_turns=2, pay="gain", verifier=verifier)
    for task, replies in [(two[0], [WRONG, ""]), (two[0], []), (two[0], [""]), (relu, ["", ""])]:
        env.reset(options={"task": task})
        for reply in replies:
            env.step(reply)
    with pytest.warns(UserWarning, match="RuntimeError"):
        env.reset(options={"task": broken})
    env.step(WRONG), env.close()
    assert stored(env.curriculum, tmp_path) == {two[0]: [0.1, 0], str(broken): [None]}


def test_the_members_of_a_vector_share_one(two, verifier, tmp_path):
    envs = gymnasium.make_vec(ID, 3, tasks=two, curriculum=True, verifier=verifier)
    envs.reset(seed=[7] * 3)
    for _ in range(4):
        assert len(set(envs.step([""] * 3)[4]["task"])) == 1
    assert sum(map(len, stored(envs.get_attr("curriculum")[0], tmp_path).values())) == 12


def test_a_task_without_a_prompt_is_drawn_again(two, verifier, tmp_path):
    curriculum = Curriculum([info(absent := tmp_path / "absent.py"), info(two[0])])
    with pytest.warns(UserWarning, match="absent.py"):
        assert [row["task"] for row in drawing.drawn_rows(curriculum, verifier, None, 8, "0")] == [two[0]] * 8
        assert set(stored(curriculum, tmp_path)[str(absent)]) == {None}
        with pytest.raises(BadOption, match="in a row"):
            drawing.drawn_rows(Curriculum([info(absent)]), verifier, None, 1, "0")


def tiny_model(folder, tokenizer):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("trl")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder


def train(folder, tasks, *flags):
    flags = "--model", folder, "--out", folder / "out", "--judge-device", "auto", "--lora-rank", 2, *flags
    return grpo.train(grpo.parse(list(map(str, [*flags, "--tasks", *tasks]))))


def saved(folder, step):
    return json.loads((folder / f"out/checkpoint-{step}/curriculum.json").read_text())["rewards"]


def test_trl_draws_lazily_and_resumes_with_or_without_it(borrowed, two, write, tmp_path, monkeypatch):
    tiny_model(tmp_path, tokenizer_of(WRONG, BROKEN))
    made, rows = [], dataset.rows
    monkeypatch.setattr(dataset, "rows", lambda *given: made.extend(given[2]) or rows(*given))
    flags = "--max-tokens", 1, "--prompts", 1, "--generations", 4, "--save-every", 1

    def resume(steps, *more):
        return train(tmp_path, two, *flags, "--eval-every", 0, "--steps", steps, *more).state.log_history

    resume(1)
    made.clear()
    with pytest.warns(UserWarning, match="without a curriculum"):
        resume(2, "--curriculum")
    (task,) = made
    assert len(saved(tmp_path, 2)[task.id]) == 4
    held_out = write(f"{RELU}contract = {{'split': 'test'}}")
    history = resume(4, "--curriculum", "--eval-every", 4, "--eval-tasks", held_out)
    windows, steps = saved(tmp_path, 4), [entry for entry in history if "curriculum/mixed_groups" in entry]
    assert windows[task.id][:4] == saved(tmp_path, 2)[task.id] and any("eval_reward" in entry for entry in history)
    assert sum(map(sum, windows.values())) == pytest.approx(4 * sum(step["reward"] for step in steps))
    assert [step["curriculum/mixed_groups"] for step in steps] == [step["reward_std"] > 0 for step in steps]
    assert any(step["curriculum/mixed_groups"] for step in steps)
    for name, family in zip(two, ("left", "right"), strict=True):
        assert 4 * sum(step[f"curriculum/draws/{family}"] for step in steps) == len(windows.get(name, []))
    with pytest.warns(UserWarning, match="is dropped"):
        assert resume(5)[-1]["step"] == 5


def test_trl_records_episodes_with_tools(borrowed, two, tmp_path):
    from test_training import byte_tokenizer, call, with_tools

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([call("submit_kernel", WRONG)])
    tiny_model(tmp_path, with_tools(tokenizer))
    (template := tmp_path / "template.j2").write_text("{{ source }}")
    only_calls = json.dumps({"generation_kwargs": {"suppress_tokens": list(range(tokenizer.vocab_size))}})
    flags = "--budget", 1, "--prompts", 1, "--generations", 4, "--max-tokens", 200, "--config", only_calls
    trainer = train(
        tmp_path, two, *flags, "--prompt-template", template, "--steps", 1, "--eval-every", 0, "--curriculum"
    )
    (window,) = saved(tmp_path, 1).values()
    assert len(window) == 4 and 0 < sum(window) == pytest.approx(4 * trainer.state.log_history[0]["reward"])


TWO_RANKS = """
import json, os, sys
from pathlib import Path
from types import SimpleNamespace
from trl import GRPOConfig
from kernel_contract import Curriculum
from kernel_contract.tasks.catalog import TaskInfo
from kernel_contract.trainers import dataset
from kernel_contract.trainers.trl_curriculum import CurriculumTrainer

folder, rank, seen = Path(sys.argv[1]), int(os.environ["RANK"]), []
prompt = [{"role": "user", "content": "?"}]
dataset.rows = lambda _, __, tasks, ___: [{"prompt": prompt, "task": tasks[0].id, "family": ""}]

def reward(task, **_):
    seen.append(task)
    return [10.0 * int(each) + rank for each in task]

args = GRPOConfig(str(folder / "out"), max_steps=2, num_generations=4, per_device_train_batch_size=6, use_cpu=True,
                  max_completion_length=1, bf16=False, report_to="none")
curriculum = Curriculum(TaskInfo(str(n), "train", None, None, (), False, "") for n in range(1000))
verifier = SimpleNamespace(jobs=1)
CurriculumTrainer(str(folder), args=args, reward_funcs=reward, curriculum=curriculum, verifier=verifier).train()
(folder / f"rank{rank}.json").write_text(json.dumps(seen))
"""


@pytest.mark.slow
def test_a_group_that_spans_two_ranks_has_one_task_and_all_its_rewards(tmp_path):
    tiny_model(tmp_path, tokenizer_of("a", "b"))
    (script := tmp_path / "ranks.py").write_text(TWO_RANKS)
    launch = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = ["env", "GLOO_SOCKET_IFNAME=lo", Path(sys.executable).with_name("torchrun"), *launch, script, tmp_path]
    subprocess.run(command, check=True, timeout=300)
    expected = {}
    for first, second in zip(*(json.loads((tmp_path / f"rank{n}.json").read_text()) for n in range(2)), strict=True):
        tasks = first + second
        assert tasks == [task for task in tasks[::4] for _ in range(4)]
        for n, task in enumerate(tasks):
            expected.setdefault(task, []).append(10 * int(task) + n // 6)
    assert saved(tmp_path, 2) == expected and len(expected) > 3


def test_verl_draws_records_and_resumes(tmp_path, monkeypatch):
    """verl's own loader, buffer and rollout records. A dict stands in for its queue, which needs Ray."""
    pytest.importorskip("verl")
    import datasets
    import transfer_queue
    from hydra import compose, initialize_config_module
    from verl.experimental.agent_loop import AgentLoopOutput
    from verl.trainer.ppo.v1 import PPOTrainerSync
    from verl.utils.tensordict_utils import list_of_dict_to_tensordict

    rewards = {"mixed": [0, 1, 0, 1], "flat": [1] * 4, "unscored": [0.3, 0.5, 0.7, 0.9]}
    prompt = [{"role": "user", "content": "?"}]
    rows = [{"prompt": prompt, "extra_info": {"task": task, "split": "train", "family": task}} for task in rewards]
    for name in ("train", "test"):
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"{name}.parquet")
    module, sampler = "pkg://kernel_contract.trainers.verl_curriculum", "trainer.v1.sampler.custom_sampler"
    flags = [
        f"data.custom_cls.path={module}",
        "data.custom_cls.name=CurriculumDataset",
        "data.dataloader_num_workers=0",
    ]
    flags += [f"{sampler}.path={module}", f"{sampler}.name=CurriculumBuffer", "data.train_batch_size=1"]
    flags += [f"data.train_files={tmp_path}/train.parquet", f"data.val_files={tmp_path}/test.parquet"]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [*flags, f"+data.cache_dir={tmp_path}"])

    tags, fields = {}, {}

    def get(keys, partition_id, select_fields):
        return list_of_dict_to_tensordict([fields[key] for key in keys]).select(*select_fields)

    monkeypatch.setattr(transfer_queue, "kv_list", lambda: {"train": tags})
    monkeypatch.setattr(transfer_queue, "kv_clear", lambda partition_id, keys: tags.clear())
    monkeypatch.setattr(transfer_queue, "kv_batch_get", get)

    def new_trainer():
        trainer = object.__new__(PPOTrainerSync)
        vars(trainer).update(config=config, tokenizer=tokenizer_of(), processor=None, global_steps=1)
        trainer.trainer_mode, trainer.parameter_sync_step = "sync", 1
        trainer.replay_buffer = trainer._build_replay_buffer()
        trainer._init_dataloader()
        return trainer

    def step(trainer):
        batch = trainer._next_train_batch()
        group, about = batch["uid"][0], batch["extra_info"][0]
        tags[group] = {"is_prompt": True, "status": "finished", "global_steps": 1}
        for n, reward in enumerate(rewards[about["task"]]):
            extra = {"reward_extra_info": {"scored": float(about["task"] != "unscored")}}
            tokens = {"prompt_ids": [1], "response_ids": [1] * (n + 1), "response_mask": [1] * (n + 1)}
            output = AgentLoopOutput(**tokens, reward_score=reward, metrics={}, extra_fields=extra)
            tags[f"{group}_{n}_0"], fields[f"{group}_{n}_0"] = {}, output.as_dict() | {"extra_info": about}
        _, metrics = trainer.replay_buffer.sample(global_steps=1, partition_id="train", batch_size=1)
        assert metrics["curriculum/mixed_groups"] == metrics["curriculum/draws/mixed"] == (about["task"] == "mixed")
        return about["task"]

    first = new_trainer()
    assert [step(first) for _ in range(60)].count("mixed") > 40
    torch.save(first.train_dataloader.state_dict(), tmp_path / "data.pt")
    later = [step(first) for _ in range(40)]
    resumed = new_trainer()
    resumed.train_dataloader.load_state_dict(torch.load(tmp_path / "data.pt", weights_only=False))
    assert [step(resumed) for _ in range(40)] == later
    assert resumed.train_dataset.state_dict() == first.train_dataset.state_dict()
    assert sorted(row["task"] for batch in resumed.val_dataloader for row in batch["extra_info"]) == sorted(rewards)
