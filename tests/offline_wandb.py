"""Real W&B runs that stay on disk, and what they hold."""

import json

import pytest


@pytest.fixture
def offline(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_PROJECT", "tests")  # So that it is put back after `kcontract train` sets it.
    yield wandb
    wandb.teardown()


def history(folder):
    """The rows that the library wrote. Its log has blocks of 32 KB, and records in pieces with headers of 7 bytes."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    if wandb.run is None:
        wandb.teardown()  # In version 0.21, `finish` can return before the service has written the log.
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


def table(folder, name):
    """Its last version."""
    (run,) = folder.glob("wandb/offline-run-*")
    path = [row[f"{name}.path"] for row in history(folder) if f"{name}.path" in row][-1]
    stored = json.loads((run / "files" / path).read_text())
    return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]
