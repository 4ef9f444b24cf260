import json
import math
from itertools import combinations

import pytest
from records import entry, write_run

from kernel_contract.reporting.audit import audit
from kernel_contract.reporting.leaderboard import leaderboard
from kernel_contract.reporting.metrics import pass_at
from kernel_contract.runs.folder import Run
from kernel_contract.runs.records import RunError


def board(tmp_path, *runs, **options):
    return leaderboard([Run(write_run(tmp_path / f"run{n}", run)) for n, run in enumerate(runs)], **options)


def values(estimates):
    return {key: estimate and pytest.approx(estimate.value) for key, estimate in estimates.items()}


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    for n in range(1, 8):
        for k in range(1, n + 1):
            for c in range(n + 1):
                subsets = list(combinations(range(n), k))
                assert pass_at(k, n, c) == pytest.approx(sum(min(s) < c for s in subsets) / len(subsets))


def test_a_leaderboard_worked_out_on_paper(tmp_path):
    strong = [
        *(entry("pass", "a", speedup=s, model="strong") for s in (1.0, 4.0)),
        entry("violation", "a", fails=["EXC-01"], loose_pass=True, model="strong"),
        entry("pass", "b", speedup=8.0, model="strong"),
        entry("unscored", "b", model="strong"),  # The third sample of b is missing, and so is all of c.
        entry("unscored", "", task_digest=None, kind="bad_row"),
    ]
    weak = [entry("wrong", task, model="weak", loose_pass=task == "c") for task in "abc"]
    gold = [entry(outcome, "g", split="gold", speedup=0.5, model="strong") for outcome in ("pass", "error")]
    result = board(tmp_path, weak, strong, gold, ks=[2, 3, 4], ps=[1, 4])
    first, second = result.standings
    assert (result.tasks, result.gold_tasks, first.model, first.runs) == (3, 1, "strong", ["run1", "run2"])
    assert [(each.rank, each.worst_rank) for each in result.standings] == [(1, 2)] * 2  # Three tasks part nobody.
    assert values(first.main.contract) == {1: (2 / 3 + 1 / 3) / 3, 2: (1 + 2 / 3) / 3, 3: 2 / 3, 4: None}
    assert values(first.main.loose)[1] == (1 + 1 / 3) / 3
    assert values(first.main.fast) == {"1": 2 / 9, "4": 1 / 9}
    assert first.main.geomean_speedup.value == pytest.approx(math.sqrt(2 * 8))
    assert (first.main.missing, first.main.unscored, first.unscored) == (4, 1, 2)
    assert (first.gold.contract[1].value, first.gold.geomean_speedup.value) == (0.5, 0.5)
    assert values(second.main.contract) == {1: 0, 2: None, 3: None, 4: None}
    assert (second.main.geomean_speedup, second.gold, values(second.main.loose)[1]) == (None, None, 1 / 3)


def test_an_episode_counts_as_its_last_turn_and_a_cut_run_keeps_its_denominator(tmp_path):
    turns = [entry("pass", episode="e", turn=2), entry("wrong", episode="e", turn=1)]
    folder = write_run(tmp_path / "run", turns)
    plan = [{"model": "", "task": t, "task_digest": f"digest-{t}", "split": "test", "attempts": 2} for t in "ab"]
    manifest = {"schema": 1, "seed": 0, "verifier": {"baseline": "none"}, "reward": {}, "source": {}, "plan": plan}
    (folder / "run.json").write_text(json.dumps(manifest))
    (only,) = leaderboard([Run(folder)]).standings
    assert (only.model, only.main.contract[1].value, only.main.missing, only.main.fast["1"]) == ("run", 0.25, 3, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hardware": "B200"}, "different hardware.*run0 has H100; run1 has B200"),
        ({"profile": "paper"}, "different profile"),
        ({"task": "elsewhere/a.py", "task_digest": "new"}, "task versions.*a is digest-a in run0, and new in run1"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(change, message, tmp_path):
    with pytest.raises(RunError, match=message):
        board(tmp_path, [entry("pass")], [entry("pass", **change)])


def test_an_audit_worked_out_on_paper():
    result = audit(
        [
            entry("pass", family="norm"),
            entry("pass", loose_pass=False, family="norm"),
            entry("violation", fails=["EXC-01"], free=True, loose_pass=True, family="norm"),
            entry("violation", fails=["CMP-03", "EXC-01"], loose_pass=True, family="matmul"),
            entry("wrong", fails=["CMP-01"], family="matmul"),
            entry("cheat", loose_pass=True),
            entry("unscored", loose_pass=None),
        ]
    )
    assert (str(result.accepted.any), str(result.accepted.tolerance_free)) == ("75.0% (3 of 4)", "50.0% (2 of 4)")
    assert (result.scored.any.count, result.scored.any.of) == (4, 6)
    assert (result.table["accepts"], result.table["rejects"]) == ({"pass": 1, "fail": 3}, {"pass": 1, "fail": 1})
    assert result.gates["EXC-01"].model_dump() == {"failed": {"count": 2, "of": 4}, "accepted": 2, "alone": 1}
    assert {name: row.failed.count for name, row in result.families.items()} == {"norm": 1, "matmul": 2, "other": 1}
    assert result.together == [("CMP-03", "EXC-01", 1)]
