import json
import subprocess
import sys

import pytest
from sources import DROPS_NAN, RIGHT, elementwise

from kernel_contract.core.verdict import GATE_TITLES


def kcontract(*arguments):
    return subprocess.run([sys.executable, "-m", "kernel_contract", *arguments], capture_output=True, text=True)


def test_verify_prints_only_the_verdict(relu, write):
    result = kcontract("verify", relu, write(elementwise(before="print('noise')")), "--json", "--seed", "7")
    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["outcome"], verdict["seed"], verdict["schema"]) == (0, "pass", 7, 1)
    assert list(verdict["gates"]) == list(GATE_TITLES)
    assert {"id", "task", "reward", "loose_pass", "speedup", "profile", "hardware", "scaled_down"} <= verdict.keys()
    assert "triton" in verdict["versions"]


def test_verify_shows_the_gates_and_exits_1(relu, write):
    result = kcontract("verify", relu, write(DROPS_NAN), "--reward", '{"gate_credit": 0}')
    assert result.returncode == 1
    assert "Counterexample for EXC-01" in result.stdout
    assert "reward 0.200" in result.stdout


def test_unscored_exits_2_with_a_verdict(write):
    result = kcontract("verify", "absent.py", write(RIGHT), "--json")
    assert (result.returncode, json.loads(result.stdout)["reward"]) == (2, None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--device", "tpu"], "device"), (["--timeout", "0"], "timeout"), (["--reward", "{"], "reward")],
)
def test_bad_usage_exits_2(relu, write, options, cause):
    result = kcontract("verify", relu, write(RIGHT), *options)
    assert result.returncode == 2
    assert f"invalid {cause}" in result.stderr


def test_a_missing_candidate_exits_2(relu):
    result = kcontract("verify", relu, "absent.py")
    assert result.returncode == 2
    assert "absent.py cannot be read" in result.stderr


def test_an_absent_gpu_is_named(relu, write):
    result = kcontract("verify", relu, write(RIGHT), "--device", "cuda:99", "--json")
    assert result.returncode == 2
    assert "cuda:99" in json.loads(result.stdout)["reason"]


def test_doctor():
    result = kcontract("doctor")
    assert result.returncode == 0
    assert "self-test ok" in result.stdout
    assert "rlimits" in result.stdout


def test_demo():
    result = kcontract("demo")
    assert result.returncode == 0
    assert "violation (reward" in result.stdout
    assert result.stdout.count("allclose accepts") == 2
