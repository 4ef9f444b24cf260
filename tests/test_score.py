import json
import subprocess
import sys
import time

import pytest
from records import outcomes, stored, write_rows
from sources import IMPORTS, RELU, elementwise, problem

from kernel_contract import Verifier, read_run
from kernel_contract.runs.folder import Run
from kernel_contract.runs.writer import Writer
from kernel_contract.scoring.replay import replay

DROPS_NAN = elementwise("tl.maximum(x, 0.0)")


def wrong(number, task):
    return {"id": f"s{number}", "task": task, "completion": elementwise(f"x + {number + 1}")}


@pytest.mark.slow
def test_score_replay_and_reweight(kcontract, borrowed, tmp_path):
    (task := tmp_path / "relu.py").write_text(RELU)
    book = {"reference": RELU.replace("class Model", "class Op"), "entry_point": "Op"}
    rows = [
        {"id": "nan", "task": "relu.py", "completion": DROPS_NAN},
        {"id": "again", "reference": RELU, "completion": f"Mine:\n```python\n{DROPS_NAN}```"},
        "{cut off",
        {"id": "book", **book, "completion": elementwise("x").replace("ModelNew", "OpNew")},
        {"id": "empty", "task": "relu.py", "completion": None},
    ]
    out = tmp_path / "run"
    result = kcontract("score", write_rows(tmp_path / "s.jsonl", rows), "--out", out)
    expected = {"nan": "violation", "again": "violation", "row-3": "unscored", "book": "wrong", "empty": "error"}
    assert outcomes(out) == expected == {verdict.id: verdict.outcome for verdict in read_run(out)}
    assert "s.jsonl, line 3: the row is not valid JSON" in stored(out)["row-3"]["reason"] in result.stderr
    assert stored(out)["again"]["repeats"] == "nan" and len(borrowed.judged) == 3
    assert stored(out)["nan"]["family"] == "activation"

    task.unlink()
    replayed = kcontract("replay", out, "nan", "--json", status=1)
    assert json.loads(replayed.stdout)["gates"]["EXC-01"] == stored(out)["nan"]["gates"]["EXC-01"]
    assert "Reproduced" in replayed.stderr
    (fixed := tmp_path / "fixed.py").write_text(elementwise())
    assert "EXC-01 was fail, and is pass" in kcontract("replay", out, "nan", "--candidate", fixed).stdout
    assert "Did you mean nan?" in kcontract("replay", out, "nam", status=2).stderr

    judged = len(borrowed.judged)
    kcontract("reweight", out, "--out", tmp_path / "new", "--reward", '{"violation": 0, "gate_credit": 0, "wrong": -1}')
    rewards = {id: row["reward"] for id, row in stored(tmp_path / "new").items()}
    assert rewards == {"nan": 0, "again": 0, "row-3": None, "book": -1, "empty": 0} and len(borrowed.judged) == judged


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_verdicts(kcontract, relu, tmp_path):
    rows = [wrong(n % 9, relu) | {"id": f"s{n}"} for n in range(12)]
    samples, killed = write_rows(tmp_path / "s.jsonl", rows), tmp_path / "killed"
    kcontract("score", samples, "--out", tmp_path / "whole", "--seed", 3)
    command = [sys.executable, "-m", "kernel_contract", "score", samples, "--out", killed, "--seed", "3", "--jobs", "1"]
    verdicts = killed / "verdicts.jsonl"
    for lines in (0, 2, 5):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while not (verdicts.exists() and verdicts.read_bytes().count(b"\n") >= lines):
                assert process.poll() is None
                time.sleep(0.01)
            process.kill()
        if lines == 2:
            verdicts.write_bytes(verdicts.read_bytes()[:-400])
            assert len(list(read_run(killed))) == verdicts.read_bytes().count(b"\n")
    assert 5 <= len(stored(killed)) < 12
    assert "unfinished" in kcontract("report", killed).stdout
    verdicts.write_bytes(verdicts.read_bytes().rstrip())
    assert "Resuming" in kcontract("score", samples, "--out", killed).stderr

    def untimed(folder):
        return {id: row | {"seconds": 0, "queue_seconds": 0} for id, row in stored(folder).items()}

    assert untimed(killed) == untimed(tmp_path / "whole") and len(stored(killed)) == 12


def test_resuming_names_what_differs(kcontract, borrowed, relu, tmp_path):
    rows, out = [wrong(0, relu), wrong(1, "later.py")], tmp_path / "run"
    samples = write_rows(tmp_path / "s.jsonl", rows)
    kcontract("score", samples, "--out", out, "--seed", 1)
    before = stored(out)
    for flags, message in {
        ("--profile", "paper"): "profile was contract, and is now paper",
        ("--seed", 2): "seed was 1, and is now 2",
        ("--reward", '{"wrong": 0}'): "reward.wrong was 0.1, and is now 0.0",
    }.items():
        assert message in kcontract("score", samples, "--out", out, *flags, status=2).stderr
    write_rows(samples, [wrong(5, relu) | {"id": "s0"}])
    assert "s0 (s.jsonl, line 1) has another" in kcontract("score", samples, "--out", out, status=2).stderr
    write_rows(samples, [*rows, wrong(2, relu)])
    manifest = (out / "run.json").read_text()
    (out / "run.json").write_text(manifest.replace('"hardware":"', '"hardware":"B200 '))
    assert "hardware was B200" in kcontract("score", samples, "--out", out, status=2).stderr
    (out / "run.json").write_text(manifest)
    with Writer(out, Verifier(), json.loads(manifest)["source"], None):
        assert "another process" in kcontract("score", samples, "--out", out, status=2).stderr
    assert stored(out) == before and before["s1"]["outcome"] == "unscored"

    (tmp_path / "later.py").write_text(RELU)
    kcontract("score", samples, "--out", out)
    assert outcomes(out) == dict.fromkeys(["s0", "s1", "s2"], "wrong") and len(borrowed.judged) == 3


def test_a_newer_run_is_refused_and_left_alone(kcontract, relu, tmp_path):
    samples = write_rows(tmp_path / "s.jsonl", [{"task": relu, "completion": ""}])
    kcontract("score", samples, "--out", tmp_path / "run")
    path = tmp_path / "run" / "verdicts.jsonl"
    path.write_text(text := path.read_text().replace('"schema":1', '"schema":9'))
    assert "has format 9" in kcontract("score", samples, "--out", path.parent, status=2).stderr
    assert path.read_text() == text


def test_a_kernelbench_run_is_judged_and_replayed_at_its_precision(kcontract, verifier, tmp_path):
    init = "self.scale = torch.nn.Parameter(torch.rand(512))"
    (tmp_path / "1_Op.py").write_text(problem("x.relu() * self.scale", init=init))
    (tmp_path / "generation_config.yaml").write_text("precision: fp16")
    (tmp_path / "level_1_problem_1_sample_0_kernel.py").write_text(f"""{IMPORTS}
@triton.jit
def kernel(x_ptr, scale_ptr, y_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, i < n)
    tl.store(y_ptr + i, tl.where(x < 0, 0, x) * tl.load(scale_ptr + i % 512), i < n)

class ModelNew(torch.nn.Module):
    def __init__(self):
        super(ModelNew, self).__init__()
        {init}

    def forward(self, x):
        assert x.dtype == self.scale.dtype == torch.float16
        y = torch.empty(x.shape, dtype=torch.float16, device=x.device)
        kernel[(triton.cdiv(x.numel(), 4096),)](x.contiguous(), self.scale, y, x.numel(), BLOCK=4096)
        return y
""")
    kcontract("score", tmp_path, "--tasks", tmp_path, "--out", out := tmp_path / "run")
    assert outcomes(out) == {"level_1_problem_1_sample_0": "pass"}
    assert replay(Run(out), *read_run(out), verifier).outcome == "pass"
