"""Runs keep the reward version that they were scored under, and are never mixed silently."""

import csv
import json

from records import entry, stored, write_rows, write_run
from sources import elementwise, problem

from kernel_contract.reporting.leaderboard import leaderboard
from kernel_contract.runs.folder import Run

GATED = problem("torch.nn.functional.silu(x) * x", "torch.randn(rows, cols)", top="rows, cols = 16, 256")


def half_done(number):
    """Wrong, with its last step left to PyTorch."""
    return {
        "id": f"s{number}",
        "reference": GATED,
        "completion": elementwise(f"x * {number + 2}", after="return y * x"),
    }


def test_a_run_resumes_under_its_own_version_and_can_be_reweighted(kcontract, tmp_path):
    samples, old, new = write_rows(tmp_path / "s.jsonl", [half_done(0)]), tmp_path / "old", tmp_path / "new"
    kcontract("score", samples, "--out", old, "--reward-version", 1)
    write_rows(samples, [half_done(0), half_done(1)])
    refusal = kcontract("score", samples, "--out", old, "--reward-version", 2, status=2).stderr
    assert "was 1, and is now 2" in refusal
    kcontract("score", samples, "--out", old)
    assert [(row["reward_version"], row["reward"]) for row in stored(old).values()] == [(1, 0.1)] * 2

    kcontract("reweight", old, "--out", new, "--reward-version", 2)
    assert all(0 < row["reward"] == 0.1 * row["own_share"] < 0.1 for row in stored(new).values())
    assert json.loads((new / "run.json").read_text())["reward_version"] == 2
    assert "Mean own share" in kcontract("report", new, "--csv", tmp_path / "rows.csv").stdout
    shares = [float(row["own_share"]) for row in csv.DictReader((tmp_path / "rows.csv").open(encoding="utf-8-sig"))]
    assert shares == [row["own_share"] for row in stored(new).values()]


def test_versions_are_ranked_together_only_after_a_reweight(kcontract, tmp_path):
    old = write_run(tmp_path / "old", [entry("pass")])
    new = write_run(tmp_path / "new", [entry("pass", reward_version=2, own_share=0.5)])
    board = ("--out", tmp_path / "board")
    assert "reweight --reward-version" in kcontract("leaderboard", old, new, *board, status=2).stderr
    upgrade = kcontract("reweight", old, "--out", tmp_path / "up", "--reward-version", 2, status=2)
    assert "no own share" in upgrade.stderr and not (tmp_path / "up").exists()
    kcontract("reweight", new, "--out", tmp_path / "down", "--reward-version", 1)
    assert [stored(run)["s0"]["reward"] for run in (new, tmp_path / "down")] == [0.5, 1]
    kcontract("leaderboard", old, tmp_path / "down", *board)


def test_fast_p_is_given_over_eager_too(tmp_path):
    timing = {"baseline": "compile", "baseline_ms": 1, "candidate_ms": 2, "noise": 0.02, "calls": 5, "eager_ms": 6}
    run = write_run(tmp_path / "run", [entry("pass", timing=timing, speedup=0.5, speedup_over_eager=3)])
    (only,) = leaderboard([Run(run)]).standings
    assert (only.main.fast["1"].value, only.main.fast_over_eager["1"].value) == (0, 1)
