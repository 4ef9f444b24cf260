"""The tools, through a real MCP client, `kcontract run` and TRL's environment."""

import asyncio
import json
import os
import re
import sys

import pytest
from endpoint import calls, fails, says, scripted
from records import write_rows
from sources import RELU, elementwise

from kernel_contract import KernelContractEnv, Verifier, read_run
from kernel_contract.core.errors import Unscorable
from kernel_contract.env.attempt import Attempt, Misuse
from kernel_contract.trainers.trl import ContractEnvironment, log_turns

# It fails, is repaired with needless work by PyTorch, and is then sped up.
REPLIES = [
    elementwise("tl.maximum(x, 0.0)"),
    elementwise(after="y[: len(y) // 8].neg_().neg_()\nreturn y"),
    elementwise(),
]
UNTIMED = "--baseline", "none", "--gates", "CMP-01,EXC-01"


def reward_in(text):
    return float(re.search(r"Reward: (\S+)\.", text)[1])


def over_mcp(flags, *wanted):
    mcp = pytest.importorskip("mcp")

    async def drive():
        arguments = ["-m", "kernel_contract", "mcp", *map(str, flags)]
        server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        async with mcp.Client(mcp.stdio_client(server)) as client:
            tools = {tool.name: list(tool.input_schema["properties"]) for tool in (await client.list_tools()).tools}
            results = [await client.call_tool(name, arguments) for name, arguments in wanted]
        return tools, [("refused: " * result.is_error) + result.content[0].text for result in results]

    return asyncio.run(drive())


@pytest.fixture
def untimed(borrowed):
    with Verifier(baseline="none", gates="CMP-01,EXC-01") as verifier:
        yield verifier


@pytest.mark.slow
def test_the_same_replies_earn_the_same_everywhere(kcontract, untimed, relu, tmp_path):
    flags = "--tasks", relu, "--out", tmp_path / "mcp", "--budget", 3, *UNTIMED
    fail, repair, fast = ({"task": relu, "code": code} for code in REPLIES)
    steps = [("check_kernel", fail), ("check_kernel", repair), ("profile_kernel", fast), ("check_kernel", fast)]
    tools, (listed, prompt, unknown, *told, spent, submitted) = over_mcp(
        flags,
        ("list_tasks", {}),
        ("get_task", {"task": relu}),
        ("get_task", {"task": "x"}),
        *steps,
        ("submit_kernel", fast),
    )
    both = ["task", "code"]
    assert tools == {
        "list_tasks": [],
        "get_task": ["task"],
        "check_kernel": both,
        "profile_kernel": both,
        "submit_kernel": both,
    }
    assert listed.endswith("3 checks left") and RELU.strip() in prompt and unknown.startswith("refused")
    assert "EXC-01" in told[0] and "Left to a library: neg" in told[1] and "registers" in told[2]
    assert re.match("refused: .*no checks are left", spent)
    expected = list(map(reward_in, told))
    assert expected == sorted(set(expected)) and reward_in(submitted) == expected[-1] == 1

    (entry,) = read_run(tmp_path / "mcp")
    checks = [json.loads(line) for line in (tmp_path / "mcp/checks.jsonl").read_text().splitlines()]
    assert len(checks) == 3 and entry.seed not in {check["seed"] for check in checks} and entry.completion == REPLIES[2]
    assert not any(str(seed) in text for text in (*told, submitted) for seed in (entry.seed, checks[0]["seed"]))

    env = KernelContractEnv([relu], verifier=untimed, max_turns=3, stop_on_pass=False)
    env.reset()
    assert [env.step(reply)[1] for reply in REPLIES] == pytest.approx(expected, abs=1e-4)

    rows = write_rows(tmp_path / "replies.jsonl", [{"task": relu, "completion": reply} for reply in (*REPLIES, "no")])
    run = (
        "run",
        "--agent",
        "replay",
        "--model",
        rows,
        "--tasks",
        relu,
        "--turns",
        4,
        "--out",
        tmp_path / "run",
        *UNTIMED,
    )
    assert "1 episodes: 1 pass" in kcontract(*run, "--no-stop-on-pass", "--pay", "gain").stdout
    turns = list(read_run(tmp_path / "run"))
    assert [turn.reward for turn in turns] == pytest.approx([*expected, 0], abs=1e-4)
    assert sum(turn.paid for turn in turns) == pytest.approx(1) == turns[-1].best_reward
    assert "stop_on_pass was False" in kcontract(*run, status=2).stderr
    kcontract("reweight", tmp_path / "run", "--reward", '{"passed": 2}', "--out", tmp_path / "doubled")
    assert sum(turn.paid for turn in read_run(tmp_path / "doubled")) == pytest.approx(2)

    rollout = ContractEnvironment(untimed)
    assert RELU.strip() in rollout.reset(reference=RELU)
    assert [reward_in(asyncio.run(rollout.check_kernel(reply))) for reply in REPLIES] == expected
    logged = {}
    assert log_turns([""], [rollout], logged.__setitem__) == [None] and asyncio.run(rollout.get_reward()) == 1
    assert [logged[f"contract/train/turn{n}/gate_failure/EXC-01"] for n in (1, 2, 3)] == [1, 0, 0]

    kcontract("leaderboard", tmp_path / "mcp", tmp_path / "run", "--out", tmp_path / "board")
    standings = json.loads((tmp_path / "board/leaderboard.json").read_text())["standings"]
    assert [standing["main"]["contract"]["1"]["value"] for standing in standings] == [1, 1]


@pytest.mark.slow
def test_a_restart_gives_no_new_budget_and_no_second_submission(relu, write, tmp_path):
    other = write(f"{RELU}# Another.\n")
    flags = "--tasks", relu, other, "--out", tmp_path, "--budget", 2
    over_mcp(flags, ("check_kernel", {"task": relu, "code": "a"}), ("submit_kernel", {"task": other, "code": "b"}))
    _, (listed, again) = over_mcp(flags, ("list_tasks", {}), ("submit_kernel", {"task": other, "code": "c"}))
    assert re.findall(r", (.*)", listed) == ["1 checks left", "submitted"] and "has its submission" in again
    assert [entry.completion for entry in read_run(tmp_path)] == ["b"]


def test_run_offers_the_tools_and_resumes_among_them(kcontract, borrowed, relu, tmp_path):
    pytest.importorskip("openai")
    wrong = {"task": relu, "code": elementwise("x")}

    def run(*answers, status=0):
        with scripted(*answers) as (url, requests):
            flags = "--base-url", url, "--retries", 0, "--tasks", relu, "--out", tmp_path, "--tools", "--budget", 2
            kcontract("run", "--agent", "openai", "--model", "m", *flags, status=status)
        return requests

    first = calls(("check_kernel", json.dumps(wrong)), ("check_kernel", "{"), ("shell", "{}"), ("submit_kernel", "{}"))
    asked, told = run(first, fails(503), status=2)
    assert len(asked["tools"]) == 5 and f"`{relu}`" in asked["messages"][0]["content"]
    answers = [message["content"] for message in told["messages"][2:]]
    for answer, part in zip(
        answers, ("Checks left: 1", "not JSON", "the tools are", "needs task and code"), strict=True
    ):
        assert part in answer
    (resumed,) = run(says("I give up."))
    (entry,) = read_run(tmp_path)
    assert resumed["messages"] == told["messages"] and borrowed.judged == [wrong["code"]] * 2
    assert (entry.outcome, entry.id) == ("wrong", f"{relu}/0/submission1") and not run(fails(500))


def test_our_own_failure_costs_no_check_and_no_submission(untimed, monkeypatch):
    attempt = Attempt(untimed, RELU, 1, 1)
    with monkeypatch.context() as patch:
        patch.setattr(untimed.desk.pool, "run", lambda job: (_ for _ in ()).throw(Unscorable("injected")))
        assert attempt.check("a", profiled=False).endswith("Checks left: 1.")
        assert attempt.submit("a").endswith("Not submitted.")
    assert attempt.finish().reward is None and attempt.check("b", profiled=False) and attempt.finish().reward == 0
    with pytest.raises(Misuse, match="has its submission"):
        attempt.check("a", profiled=False)
