"""Sample files and stored runs for the tests."""

import json

from kernel_contract import Reward
from kernel_contract.core.verdict import GATE_TITLES
from kernel_contract.runs.records import Entry


def write_rows(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def stored(folder):
    rows = [json.loads(line) for line in (folder / "verdicts.jsonl").read_text().splitlines()]
    assert len({(row["model"], row["id"]) for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


def outcomes(folder):
    return {id: row["outcome"] for id, row in stored(folder).items()}


def entry(outcome, task="a", *, fails=(), free=False, **fields):
    gates = {name: {"status": "pass" if outcome in ("pass", "violation") else "not_run"} for name in GATE_TITLES}
    gates |= {name: {"status": "fail", "reason": fields.get("reason", ""), "tolerance_free": free} for name in fails}
    usual = {"task_digest": f"digest-{task}", "hardware": "H100", "profile": "contract", "seed": 0}
    made = Entry(**usual | {"loose_pass": outcome == "pass"} | fields, task=task, outcome=outcome, gates=gates)
    return made.model_copy(update={"reward": Reward()(made)})


def write_run(folder, entries):
    folder.mkdir()
    numbered = (each.model_copy(update={"id": each.id or f"s{n}"}) for n, each in enumerate(entries))
    write_rows(folder / "verdicts.jsonl", [each.to_json() for each in numbered])
    return folder
