"""A damaged line in a run costs only that line."""

import errno
import json

import pytest
from records import entry, outcomes, stored, write_rows, write_run

from kernel_contract import read_run
from kernel_contract.runs import reweight

DAMAGE = {
    "cut": lambda line: line[:40] + b"\n",
    "zeros": lambda line: b"\0" * 99 + line[99:],
    "not UTF-8": lambda line: line.replace(b"error", b"\xff\xfe"),
    "no object": lambda line: b"[1]\n",
    "no format": lambda line: line.replace(b'"schema":1', b'"schema":"x"'),
}


def damage(path, number, how="cut"):
    lines = path.read_bytes().splitlines(keepends=True)
    lines[number - 1] = DAMAGE[how](lines[number - 1])
    path.write_bytes(b"".join(lines))
    return lines[number - 1]


@pytest.mark.parametrize("how", DAMAGE)
def test_it_is_named_counted_kept_and_redone(how, kcontract, relu, tmp_path):
    samples, run = write_rows(tmp_path / "s.jsonl", [{"task": relu, "completion": ""}] * 3), tmp_path / "run"
    kcontract("score", samples, "--out", run)
    line = damage(run / "verdicts.jsonl", 2, how)
    report = kcontract("report", run, "--json")
    assert "line 2 of" in report.stderr
    assert [json.loads(report.stdout)[name] for name in ("samples", "damaged_lines", "owed")] == [2, 1, 1]
    words = kcontract("leaderboard", run, "--out", tmp_path).stdout.split()  # The versions decide where it wraps.
    assert "Damaged lines, which are left out: 1" in " ".join(words)
    kcontract("reweight", run, "--out", tmp_path / "again")
    assert line in (tmp_path / "again/verdicts.jsonl").read_bytes()
    with pytest.warns(UserWarning, match="line 2 of"):
        assert len(list(read_run(run))) == 2
    with pytest.warns(UserWarning, match="kept in damaged.txt"):
        kcontract("score", samples, "--out", run)
    assert len(outcomes(run)) == 3 and (run / "damaged.txt").read_bytes() == line


def test_a_run_that_an_editor_has_saved_is_whole(kcontract, relu, tmp_path):
    kcontract("score", write_rows(tmp_path / "s.jsonl", [{"task": relu, "completion": ""}]), "--out", tmp_path / "run")
    clean = kcontract("report", tmp_path / "run", "--json").stdout
    for path in (tmp_path / "run").glob("*.json*"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert kcontract("report", tmp_path / "run", "--json").stdout == clean


def test_an_episode_is_judged_again_from_its_transcript(kcontract, relu, tmp_path):
    rows = write_rows(tmp_path / "r.jsonl", [{"task": relu, "completion": f"No code, {n}."} for n in range(3)])
    command = "run", "--agent", "replay", "--model", rows, "--tasks", relu, "--turns", 3, "--out", tmp_path / "run"
    kcontract(*command)
    before = [(id, row["completion"]) for id, row in stored(tmp_path / "run").items()]
    damage(tmp_path / "run/verdicts.jsonl", 2), damage(tmp_path / "run/transcripts.jsonl", 1)
    write_rows(rows, [{"task": relu, "completion": "Asked again."}] * 3)
    with pytest.warns(UserWarning, match="kept in damaged.txt"):
        kcontract(*command)
    assert [(id, row["completion"]) for id, row in stored(tmp_path / "run").items()] == before
    assert len((tmp_path / "run/damaged.txt").read_bytes().splitlines()) == 2


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_reweight_leaves_nothing(exists, kcontract, tmp_path, monkeypatch):
    def full(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    run, out = write_run(tmp_path / "run", [entry("pass")]), tmp_path / "new/out"
    (run / "tasks").mkdir(), exists and out.mkdir(parents=True)
    monkeypatch.setattr(reweight, "replace_file", full)
    assert "No space" in kcontract("reweight", run, "--out", out, status=2).stderr
    assert not any(out.iterdir()) if exists else not out.parent.exists()
