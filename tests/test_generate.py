"""`kcontract generate`, and the stream of tasks behind it."""

import ast
import json
import re
import shutil
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice, product

import pytest
import torch

from kernel_contract import KernelContractEnv, list_tasks
from kernel_contract.core.candidate import digest_of
from kernel_contract.core.jobs import CheckTask, Describe
from kernel_contract.generator import folder
from kernel_contract.generator.candidates import Candidates, Selection, outline
from kernel_contract.generator.chance import Chance, Paths
from kernel_contract.generator.families import FAMILIES
from kernel_contract.tasks.catalog import built_in, read_task
from kernel_contract.tasks.declared import declared, declared_at_start
from kernel_contract.tasks.structure import structure
from kernel_contract.trainers import dataset

QUICK = ("--family", "activation", "--seed", 3, "--device", "auto")


def drawn(seed, count, **selection):
    return list(islice(Candidates(seed, Selection(**selection)), count))


def files(path):
    return {each.name: each.read_bytes() for each in path.iterdir()}


@pytest.fixture(scope="module")
def many():
    return drawn(0, 1300)


@pytest.fixture(scope="module")
def made(verifier, tmp_path_factory):
    folder.generate(verifier, out := tmp_path_factory.mktemp("generated"), 4, 3, Selection(families=["activation"]))
    return out


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made, tmp_path / "out")


@pytest.fixture
def jobs(borrowed, monkeypatch):
    asked, run = [], borrowed.run
    monkeypatch.setattr(borrowed, "run", lambda job: asked.append(type(job)) or run(job))
    return asked


def test_each_path_is_taken_once():
    paths, taken, more = Paths(Chance("seed")), [], True
    while more:
        first = paths.pick("ab")
        taken.append(first + "".join(paths.pick("xyz") for _ in range(2 * (first == "a"))))
        more = paths.end()
    assert sorted(taken) == [*(f"a{x}{y}" for x, y in product("xyz", repeat=2)), "b"] != taken


def test_a_seed_gives_the_same_tasks_as_in_the_release(many):
    """A folder resumes only if they are."""
    assert digest_of("".join(each.file + each.source for each in many)) == "b4d4646225cc80a9"
    assert len({each.source for each in many} & {each.source for each in drawn(1, 300)}) < 3


def test_the_tasks_are_varied_and_say_what_they_are(many):
    about = [declared_at_start(each.source) for each in many]
    assert Counter(each.family for each in about) == dict.fromkeys(FAMILIES, 100)
    assert {each.level for each in about} == {1, 2, 3, 4} and len({each.dtypes for each in about}) == 3
    assert len({each.structure for each in many}) > 1100 and 80 < sum(each.split == "test" for each in about) < 200
    for mark in ('"backward": True', "nn.Parameter", "self.eps", '"allowed_ops": ["matmul"]', ", stream", "float16)"):
        assert 20 < sum(mark in each.source for each in many) < 1100, mark
    assert max(len(line) for each in many for line in each.source.splitlines()) <= 120


def test_each_runs_and_has_no_unused_name(many):
    for each in many[:260]:
        exec(each.source, names := {})
        with torch.device("meta"):
            results = names["Model"](*names["get_init_inputs"]())(*names["get_inputs"]())
        assert all(y.numel() for y in (results if isinstance(results, tuple) else [results]))
        code = each.source[each.source.index("}\n") :]
        bound = {node.id for node in ast.walk(ast.parse(each.source)) if isinstance(node, ast.Name)}
        bound |= {node.arg for node in ast.walk(ast.parse(each.source)) if isinstance(node, ast.arg)}
        once = {name for name in bound if len(re.findall(rf"\b{name}\b", code)) == 1}
        assert once <= {"self", "nn", "F", "torch", "super", "len", "float"}, each.source


def test_names_and_sizes_make_no_new_task(many):
    def model(source):
        return source[source.index("class Model") : source.index("def get_inputs")]

    assert len({outline(model(each.source)) for each in many}) == len(many)
    own = "def forward(self, x): return F.relu(x * self.gain + 1e-5)"
    assert outline(own) == outline(own.replace("x", "h").replace("gain", "w").replace("1e-5", "3"))
    assert outline(own) != outline(own.replace("relu", "gelu"))


def test_a_structure_has_one_split_and_none_is_held_out(many):
    splits, held_out = defaultdict(set), {structure(ast.parse(read_task(task)[1])) for task in built_in()}
    both = [each for seed in (1, 2) for each in drawn(seed, 450, families=["activation"])]
    for each in (*many, *both):
        tree = ast.parse(each.source)
        imported = ast.Module([node for node in tree.body if not isinstance(node, ast.Assign)], [])
        splits[structure(tree)] |= {declared(tree).split, declared(imported).split}
        assert not any(isinstance(node, ast.For | ast.While) for node in ast.walk(tree))
    assert len(splits) < len(many) + len(both) - 400 and {len(each) for each in splits.values()} == {1}
    assert not held_out & splits.keys()
    scans = drawn(4, 1200, families=["scan"])  # A plain running total is a built-in test task.
    assert any("built_in" in each.passed_over for each in scans) and not held_out & {each.structure for each in scans}


def test_a_selection_is_kept_to():
    chosen = drawn(0, 30, families=["norm", "matmul"], levels=[2], splits=["test"])
    about = {declared_at_start(each.source)[:3] for each in chosen}
    assert about == {("test", 2, "norm"), ("test", 2, "matmul")}


def test_the_folder_is_read_by_all_that_reads_tasks(made, verifier, kcontract):
    tasks = list_tasks(made)
    assert len(tasks) == 4 and all(task.family == "activation" and task.summary for task in tasks)
    assert '"split"' not in KernelContractEnv(made, verifier=verifier).reset(seed=0)[0]
    printed = kcontract("check-task", tasks[0].id, "--device", "cpu").stdout
    assert "1 sound" in printed and "1 of 1 ran scaled down" in printed


def test_it_resumes_after_a_kill_and_keeps_an_edit(out, made, kcontract, jobs):
    lines = (out / "generated.jsonl").read_bytes().splitlines(keepends=True)
    names = [json.loads(line)["file"] for line in lines[1:]]
    (out / "generated.jsonl").write_bytes(b"".join(lines[:-1]) + lines[-1][:40])
    (out / names[-1]).unlink(), (out / names[-2]).unlink(), (out / names[0]).write_text("mine")
    result = kcontract("generate", "--count", 4, "--out", out, *QUICK)
    assert "Resuming: 3 of 4" in result.stderr and "holds 4 tasks" in result.stdout
    assert files(out) == files(made) | {names[0]: b"mine"} and 1 <= jobs.count(CheckTask) <= 2


def test_an_unsound_task_is_dropped_and_a_spent_selection_says_so(tmp_path, kcontract, monkeypatch):
    sound, other = drawn(3, 2, families=["activation"])
    flat = replace(other, source=re.sub(r"(?m)^        return .*", "        return x * 0", other.source))
    monkeypatch.setattr(folder, "Candidates", lambda *given: [flat, sound])
    result = kcontract("generate", "--count", 2, "--out", tmp_path, *QUICK, status=2)
    assert "zeros 1" in result.stdout and "can give only 1 sound" in result.stderr
    assert files(tmp_path).keys() == {sound.file, "generated.jsonl"}


def test_a_benchmark_is_kept_out_however_it_is_written(made, tmp_path, kcontract):
    first = json.loads((made / "generated.jsonl").read_text().splitlines()[1])["file"]
    source = re.sub(r"\bh\b", "value", (made / first).read_text()).replace(".float()", "")
    (benchmark := tmp_path / "benchmark").mkdir()
    (benchmark / "1_Problem.py").write_text(source[source.index("class Model") :], newline="\r\n")
    result = kcontract("generate", "--count", 1, "--out", tmp_path / "out", *QUICK, "--exclude", "gelu", benchmark)
    assert "excluded 1" in result.stdout and first not in files(tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--count", 5, "--family", "activation", "--seed", 4), "was started with seed 3"),
        (("--count", 5, "--seed", 3), "was started with families ['activation']"),
        (("--count", 5, *QUICK, "--exclude", "gelu"), "other exclusions"),
        (("--count", 2, *QUICK), "already holds 4 tasks"),
        (("--count", 5, "--family", "gated_recurrence"), "the choices are: activation"),
        (("--count", 5, "--split", "gold"), "the choices are: train, test"),
        (("--count", 5, "--exclude", "nowhere"), "nowhere cannot be read"),
        (("--count", 5, "--exclude", __file__), "is no task"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(out, made, kcontract, flags, cause):
    assert cause in kcontract("generate", "--out", out, *flags, status=2).stderr
    assert files(out) == files(made)


def test_other_files_and_other_releases_are_refused(out, kcontract):
    index = out / "generated.jsonl"
    index.write_text(re.sub('"digest":"....', '"digest":"0000', index.read_text()))
    assert "composes other tasks" in kcontract("generate", "--count", 5, "--out", out, *QUICK, status=2).stderr
    index.write_text('{"schema": 2}\n')
    assert "upgrade" in kcontract("generate", "--count", 5, "--out", out, *QUICK, status=2).stderr
    index.unlink()
    assert "holds other files" in kcontract("generate", "--count", 5, "--out", out, *QUICK, status=2).stderr


def test_too_many_are_refused_at_once_with_the_number_that_there_are(tmp_path, kcontract):
    most, flags = len(drawn(0, None, families=["activation"], splits=["test"])), ("--family", "activation")
    result = kcontract("generate", "--count", 9999, "--out", tmp_path / "out", *flags, "--split", "test", status=2)
    assert f"at most {most} distinct" in result.stderr and not (tmp_path / "out").exists()
    assert "at most 0" in kcontract("generate", "--count", 1, "--out", tmp_path, *flags, "--level", 4, status=2).stderr


@pytest.mark.parametrize(
    "flags", [("--gates", "CMP-01,PRC-01"), pytest.param(("--no-tf32", "--gates", "PRC-01"), marks=pytest.mark.slow)]
)
def test_export_asks_a_judge_only_about_changed_tasks(out, tmp_path, kcontract, jobs, flags):
    def exported():
        command = "export", out, "--trainer", "trl", "--split", "train", "--split", "test", *flags
        kcontract(*command, "--out", tmp_path / "rows.jsonl")
        return (tmp_path / "rows.jsonl").read_text()

    changed = sorted(out.glob("*.py"))[0]
    changed.write_text(re.sub(r"= (\d+), ", r"= 3 * \1, ", changed.read_text(), count=1))
    quick = exported()
    assert "--no-tf32" in flags or jobs.count(Describe) == 2  # And about the first of the others.
    (out / "generated.jsonl").unlink()
    assert quick == exported()


def test_stored_prompts_are_not_used_if_a_judge_would_state_otherwise(out, verifier):
    index, tasks = out / "generated.jsonl", list_tasks(out)
    right = dataset.rows(verifier, "verl", tasks)
    index.write_text(index.read_text().replace('"training":true', '"training":false'))
    assert '"training":false' in index.read_text() and dataset.rows(verifier, "verl", tasks) == right


@pytest.mark.slow
def test_one_task_of_each_family_is_sound(tmp_path, kcontract):
    result = kcontract("generate", "--count", len(FAMILIES), "--out", tmp_path, "--device", "auto")
    assert "Dropped: none" in result.stdout and {task.family for task in list_tasks(tmp_path)} == FAMILIES.keys()
