"""A gate of one's own, a subset of the twelve, and a function as the reward."""

import json
import re
from pathlib import Path

import pytest
from records import write_rows
from sources import RELU, elementwise, problem

from kernel_contract import Gate, KernelContractEnv, Verifier, read_run
from kernel_contract.core.own_code import resolve

MANUAL = (Path(__file__).parents[1] / "docs/customising.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
# Among thousands of random values, only the gate's are in order.
SLIPS_ON_SORTED = elementwise(
    after="v = x.flatten()\nreturn y + 1 if len(v) > 999 and v[0] < v[-1] and (v[1:] >= v[:-1]).all() else y"
)


def test_the_manuals_gate_runs_from_outside_the_package_and_is_recorded(kcontract, relu, tmp_path):
    assert len(EXAMPLE.splitlines()) < 30
    (file := tmp_path / "my_gate.py").write_text(EXAMPLE)
    rows = [{"task": relu, "id": "right", "completion": elementwise()}]
    rows += [{"task": relu, "id": "sorted", "completion": SLIPS_ON_SORTED}]
    flags = write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "own", "--jobs", 1, "--gates", "exc-01"
    kcontract("score", *flags, "--extra-gate", f"{file}:Lean")
    found = {entry.id: entry for entry in read_run(tmp_path / "own")}
    assert (found["right"].outcome, found["right"].gates["OWN-01"].status) == ("pass", "pass")
    assert (found["sorted"].outcome, list(found["sorted"].failures)) == ("violation", ["OWN-01"])
    assert "gate OWN-01 was" in kcontract("score", *flags, status=2).stderr
    assert json.loads(kcontract("report", tmp_path / "own", "--json").stdout)["gates"]["OWN-01"]["alone"] == 1

    plain = write_rows(tmp_path / "plain.jsonl", [{"task": relu, "completion": "no code", "model": "other"}])
    kcontract("score", plain, "--out", tmp_path / "plain")
    board = "leaderboard", tmp_path / "own", tmp_path / "plain", "--out", tmp_path / "board"
    assert "only with --mixed: own has" in kcontract(*board, status=2).stderr
    kcontract(*board, "--mixed")
    assert "own has its own gate OWN-01" in (tmp_path / "board/leaderboard.md").read_text()


class Told(Gate):
    """It does what the candidate's last line says."""

    name, term, advice = "TOLD", "It is never negative.", "Clamp it."

    def check(self, trial):
        (x,) = trial.inputs()
        match trial.source.split()[-1]:
            case "outputs":
                return f"its least is {float(trial.outputs(x * 0 - 3)[0].min())}"
            case "crashes":
                return trial.mismatch(x[:1])
            case "strided":
                return trial.mismatch(x[:, ::2])
            case "nan":
                return trial.mismatch(x.masked_fill(x > 0.9, float("nan")))
            case "fine":
                return None
            case "refused":
                return trial.mismatch(x, x)
            case "raises":
                return 1 / 0
        return True


@pytest.fixture(scope="module")
def narrow():
    with Verifier(gates=[], extra_gates=[Told], baseline="none") as verifier:
        yield verifier


@pytest.mark.parametrize(
    ("word", "outcome", "status", "reason"),
    [
        ("outputs", "violation", "fail", "its least is 0.0"),
        ("crashes", "violation", "fail", "on its inputs, AssertionError"),
        ("refused", "pass", "not_checkable", "the reference fails on it"),
        ("raises", "unscored", None, "the gate TOLD raised ZeroDivisionError"),
        ("neither", "unscored", None, "must return a reason or None"),
    ],
)
def test_a_fault_is_charged_to_whoever_made_it(narrow, word, outcome, status, reason):
    verdict = narrow.verify(RELU, f"{elementwise(before='assert len(x) > 1')}# {word}")
    gate = verdict.gates.get("TOLD")
    assert (verdict.outcome, gate and gate.status) == (outcome, status)
    assert reason in (gate or verdict).reason


def test_a_gates_inputs_keep_their_strides_and_their_nan(narrow):
    for word, faulty in (
        ("nan", elementwise("tl.maximum(x, 0.0)")),
        ("strided", elementwise().replace(".contiguous()", "")),
    ):
        assert [narrow.verify(RELU, f"{code}# {word}").outcome for code in (elementwise(), faulty)] == [
            "pass",
            "violation",
        ]


def test_a_pass_is_judged_again_with_another_comment(narrow, relu):
    env = KernelContractEnv([relu], verifier=narrow, max_turns=2, stop_on_pass=False)
    env.reset(seed=0)
    assert [env.step(f"{elementwise()}# {word}")[4]["outcome"] for word in ("fine", "outputs")] == ["pass", "violation"]


def test_a_gate_that_is_kept_has_all_its_probes(verifier):
    task = problem("x.relu()", top='rows, cols = 8, 512\ncontract = {"backward": True}')
    wrong_at_zero = f"""{elementwise()}
class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Plain()(x)

    @staticmethod
    def backward(ctx, dy):
        return dy * (ctx.saved_tensors[0] >= 0)

Plain = ModelNew
class ModelNew(torch.nn.Module):
    def forward(self, x):
        return Relu.apply(x)
"""
    assert list(verifier.desk.judge(task, wrong_at_zero, 1, ("CMP-02",)).verdict.failures) == ["CMP-02"]


def test_the_prompt_has_the_terms_that_are_checked_and_the_feedback_has_the_gate(narrow, relu):
    env = KernelContractEnv([relu], verifier=narrow)
    prompt, _ = env.reset(seed=0)
    assert "- It is never negative." in prompt and "signed ones" in prompt and "NaN" not in prompt
    assert "TOLD: its least is 0.0. Clamp it." in env.step(f"{elementwise()}# outputs")[0]


def test_what_a_gate_that_is_left_out_is_about_fails_no_other(verifier):
    task = problem("x.relu()", top='rows, cols = 8, 512\ncontract = {"backward": True}')
    faulty = elementwise("tl.maximum(x, 0.0)", mask="i < n // 512 * 512")
    others = "CMP-01", "ORD-02", "ORD-03", "PRC-01", "EXC-02", "RES-01", "RES-02"
    verdict = verifier.desk.judge(task, faulty, 1, others).verdict
    assert (verdict.outcome, verdict.own_share) == ("pass", 1), verdict.failures
    assert {verdict.gates[name].status for name in ("CMP-02", "CMP-03", "EXC-01")} == {"not_applicable"}
    assert list(verifier.desk.judge(task, faulty, 1, ("EXC-01",)).verdict.failures) == ["EXC-01"]
    assert verifier.desk.judge(task, elementwise("x"), 1, ()).verdict.outcome == "wrong"


class Nameless(Gate):
    def check(self, trial):
        return None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gates": ["EXC-1"]}, "unknown gates"),
        ({"extra_gates": [Told, Told()]}, "two gates are named TOLD"),
        ({"extra_gates": [Nameless]}, "needs a name"),
        ({"extra_gates": [len]}, "must be a subclass"),
        ({"extra_gates": ["gate.py"]}, "FILE:NAME"),
        ({"extra_gates": "missing.py:Lean"}, "cannot be loaded from missing.py"),
        ({"reward": f"{__file__}:missing"}, "defines no missing"),
        ({"reward": 3}, "must be a Reward or a function"),
    ],
)
def test_a_bad_option_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        Verifier(**options)


def test_any_function_is_a_reward(borrowed, kcontract, relu, tmp_path):
    assert Verifier(reward=lambda verdict: verdict.reward - 1).verify(relu, "no code").reward == -1
    assert Verifier(reward=lambda verdict: 1 / 0).verify("missing.py", "no code").reward is None
    for reward, message in ((lambda v: v.speedup * 2, "raised TypeError"), (lambda v: v.speedup, "gave None")):
        with pytest.raises(ValueError, match=f"on a verdict of error, the reward {message}"):
            Verifier(reward=reward).verify(relu, "no code")

    (file := tmp_path / "pay.py").write_text("def pay(verdict):\n    return -len(verdict.outcome)\n")
    rows = write_rows(tmp_path / "rows.jsonl", [{"task": relu, "completion": "no code"}])
    kcontract("score", rows, "--out", tmp_path / "a", "--reward", f"{file}:pay")
    reweight = "reweight", tmp_path / "a", "--out", tmp_path / "b"
    assert "has a function as its reward" in kcontract(*reweight, status=2).stderr
    file.write_text("def pay(verdict):\n    return 1 / 0\n")
    assert "raised ZeroDivisionError" in kcontract(*reweight, "--reward", f"{file}:pay", status=2).stderr
    kcontract(*reweight, "--reward", "{}")
    assert [next(read_run(tmp_path / name)).reward for name in "ab"] == [-5, 0]
    refusal = kcontract("leaderboard", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "board", status=2)
    assert "differ in their reward" in refusal.stderr


def test_a_hash_follows_the_code_and_its_settings():
    def scaled(factor):
        return lambda verdict: factor * verdict.reward

    one, again, two = (resolve(scaled(factor), "")[1] for factor in (1, 1, 2))
    assert one == again != two and resolve(Told(), "")[1] != resolve(Nameless(), "")[1]
