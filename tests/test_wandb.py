import json
import sys

import pytest
from records import entry, outcomes, write_rows
from sources import elementwise

from kernel_contract import KernelContractEnv, LogToWandb, WandbLog

wandb = pytest.importorskip("wandb")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    wandb.teardown()


def history(folder):
    """The rows that the library wrote. Its log has blocks of 32 KB, and records in pieces with headers of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pieces, rows = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, pieces = Record.FromString(pieces), b""
            if items := record.history.item:
                row = {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}
                rows.append({name.removeprefix("kernel_contract/"): value for name, value in row.items()})
    return rows


def failures(folder):
    newest = max(folder.glob("wandb/offline-run-*/files/media/table/**/*.json"), key=lambda path: path.stat().st_mtime)
    table = json.loads(newest.read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def test_scoring_logs_the_breakdown(kcontract, relu, tmp_path):
    values = ["tl.maximum(x, 0.0)", "x", "x", "x"]
    rows = [{"id": n, "task": relu, "completion": elementwise(value)} for n, value in enumerate(values)]
    kcontract("score", write_rows(tmp_path / "s.jsonl", rows), "--out", tmp_path / "run", "--wandb", "audit")
    (point,) = history(tmp_path)
    assert (point["samples"], point["outcome/wrong"], point["gate_failure/EXC-01"]) == (4, 0.75, 0.25)
    assert (point["accepted/loose"], point["accepted/contract"], point["accepted/gap"]) == (1, 0, 1)
    assert sum(point["reward.values"]) == 4
    assert sorted(row["gates"] for row in failures(tmp_path)) == ["CMP-01"] * 3 + ["EXC-01"]


def test_a_run_of_its_own_gets_a_point_for_each_window(tmp_path):
    with WandbLog("p", window=2) as log:
        for verdict in (entry("wrong", fails=["CMP-01"]), *(entry("pass", speedup=s) for s in (1.0, 2.0, 8.0))):
            log.log([verdict])
    first, second = history(tmp_path)[:2]
    assert (first["gate_failure/CMP-01"], second["gate_failure/CMP-01"], second["speedup_geomean"]) == (0.5, 0, 4)
    assert sum(second["speedup.values"]) == 2


def test_the_wrapper_joins_a_trainers_run_and_leaves_its_steps_alone(verifier, relu, tmp_path):
    env = LogToWandb(KernelContractEnv(relu, verifier=verifier))
    with wandb.init(project="trainer") as run:
        for step, replies in enumerate([["no code", elementwise("x")], ["no code"]]):
            for reply in replies:
                env.reset(seed=0)
                env.step(reply)
            run.log({"loss": step})
        env.close()
        assert wandb.run is run and run.step == 2
    points = [(row["_step"], row["loss"], row["outcome/error"]) for row in history(tmp_path) if "loss" in row]
    assert points == [(0, 0, 0.5), (1, 1, 1)]


@pytest.mark.parametrize("fault", ["absent", "init", "log"])
def test_scoring_goes_on_without_it(fault, kcontract, relu, tmp_path, monkeypatch):
    def broken(*arguments, **options):
        raise OSError("the disk is full")

    if fault == "absent":
        monkeypatch.setitem(sys.modules, "wandb", None)
    else:
        monkeypatch.setattr(wandb if fault == "init" else wandb.Run, fault, broken)
    samples = write_rows(tmp_path / "s.jsonl", [{"id": "a", "task": relu, "completion": ""}])
    with pytest.warns(UserWarning, match="not installed" if fault == "absent" else "disk is full"):
        kcontract("score", samples, "--out", tmp_path / "run", "--wandb", "p")
    assert outcomes(tmp_path / "run") == {"a": "error"}
