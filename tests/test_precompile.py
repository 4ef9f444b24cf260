"""Kernels are compiled ahead on idle cores. The judge runs in this process, so that the test can wait for that."""

import os
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from in_process import COLS, LARGE, RELU, ROWS, judge_with
from sources import elementwise, problem

from kernel_contract.core.settings import Settings
from kernel_contract.judge import ahead, precompiler
from kernel_contract.judge.findings import Findings
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.rehearsals import Rehearsals
from kernel_contract.judge.room import Room
from kernel_contract.judge.session import Session
from kernel_contract.judge.supply import Runners
from kernel_contract.judge.track import Timer, Track
from kernel_contract.sandbox import usage
from kernel_contract.sandbox.fork_server import ForkServer
from kernel_contract.sandbox.process import Runner
from kernel_contract.scheduler.lease import Lease
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task


@pytest.fixture
def compiled(monkeypatch):
    """Counts kernels before the precompiler starts, when it has ended, and after the gates."""
    counts, start, close = [], Rehearsals.start, Session.close

    def count(runner):
        counts.append(len(list(runner.scratch.rglob("*.cubin"))))

    def waiting(rehearsals, runner, request):
        counts.clear()
        count(runner)
        start(rehearsals, runner, request)
        deadline = time.monotonic() + 60
        while time.sleep(0.2) or usage.members(runner.companion.pid):
            assert time.monotonic() < deadline
            runner.companion.watch()
        count(runner)

    monkeypatch.setattr(precompiler, "idle_cores", lambda: 2)
    monkeypatch.setattr(Rehearsals, "start", waiting)
    monkeypatch.setattr(Session, "close", lambda session: (count(session.runner), close(session)))
    return counts


def test_compiling_is_done_without_the_gpu(own_judge, monkeypatch):
    sessions, known, appeared, ready, claim = [], set(), [], Session.ready, Lease._claim

    def noting(lease, **changes):
        """Each new binary is put down to the turn that now ends."""
        new = {path for each in sessions if each.has_runner for path in each.runner.scratch.rglob("*.cubin")} - known
        known.update(new), appeared.extend([lease.turn] * len(new))
        claim(lease, **changes)

    monkeypatch.setattr(precompiler, "cores_for", lambda task: 0)
    monkeypatch.setattr(precompiler, "pays", lambda task, text: False)
    monkeypatch.setattr(Session, "ready", lambda session: sessions.append(session) or ready(session))
    monkeypatch.setattr(Lease, "_claim", noting)
    assert own_judge(RELU, elementwise("x")).outcome == "wrong"
    assert set(appeared) == {"none"}


def test_the_gates_find_their_kernels_compiled(own_judge, compiled):
    assert own_judge(RELU, elementwise()).outcome == "pass"
    before, ahead, after = compiled
    assert before < ahead == after


def test_no_kernel_is_compiled_by_both_the_runner_and_its_rehearsal(own_judge, monkeypatch):
    """Each compilation lingers before it is stored, so the two would meet in most of them."""
    noting = """
    def note(stage, *args, real=triton.backends.nvidia.compiler.CUDABackend.make_cubin):
        with open(os.path.dirname(__file__) + "/compiled", "a") as log:
            print(args[1]["hash"], os.getpgid(0), file=log)
        __import__("time").sleep(0.2)
        return real(stage, *args)

    triton.backends.nvidia.compiler.CUDABackend.make_cubin = note
    """
    lines, close = [], Session.close

    def reading(session):
        lines.extend((session.runner.scratch / "compiled").read_text().splitlines())
        close(session)

    monkeypatch.setattr(precompiler, "pays", lambda task, text: False)
    monkeypatch.setattr(precompiler, "idle_cores", lambda: 2)
    monkeypatch.setattr(Session, "close", reading)
    assert own_judge(RELU, elementwise(top=noting)).outcome == "pass"
    kernels, groups = zip(*map(str.split, lines), strict=True)
    assert len(set(kernels)) == len(kernels) and len(set(groups)) == 2


def test_a_stalled_rehearsal_costs_the_candidate_only_a_short_wait(own_judge, monkeypatch):
    stall = """
    def stall(stage, *args, real=triton.backends.nvidia.compiler.CUDABackend.make_cubin):
        if os.getpid() != os.getpgid(0) and not os.path.exists("stalled"):  # One of the rehearsal's compilers.
            os.mkdir("stalled")
            __import__("time").sleep(600)
        return real(stage, *args)

    triton.backends.nvidia.compiler.CUDABackend.make_cubin = stall
    """
    start = Rehearsals.start

    def until_stalled(rehearsals, runner, request):
        start(rehearsals, runner, request)
        while not (runner.scratch / "stalled").exists():
            time.sleep(0.05)

    monkeypatch.setattr(precompiler, "pays", lambda task, text: False)
    monkeypatch.setattr(precompiler, "idle_cores", lambda: 1)
    monkeypatch.setattr(Rehearsals, "start", until_stalled)
    assert own_judge(RELU, elementwise(top=stall)).outcome == "pass"


def test_cores_that_fall_idle_later_go_to_a_candidate_that_is_slow_to_compile(own_judge, monkeypatch):
    idle, started = iter([0, 0]), []
    monkeypatch.setattr(precompiler, "pays", lambda task, text: False)
    monkeypatch.setattr(precompiler, "cores_for", lambda task: next(idle, 3))
    monkeypatch.setattr(ahead, "_WORTH_ANOTHER_LOOK", 0)
    monkeypatch.setattr(Rehearsals, "start", lambda rehearsals, runner, request: started.append(request))
    assert own_judge(RELU, elementwise()).outcome == "pass"
    (request,) = started
    assert request.rehearsals and request.processes == 3


@pytest.mark.slow
def test_a_precompiler_past_its_memory_limit_is_ended_and_costs_the_candidate_nothing(own_judge, compiled, monkeypatch):
    lost, lose = [], Runner._lose
    monkeypatch.setattr(Runner, "_lose", lambda runner, reason: lost.append(reason) or lose(runner, reason))
    hoard = "if x.is_meta: __import__('signal').alarm(0); held = b'1' * (2 << 30); __import__('time').sleep(600)"
    assert own_judge(RELU, elementwise(before=hoard)).outcome == "pass"
    assert "host memory limit" in lost[0]


def test_a_kernel_that_does_not_compile_takes_no_runner_and_no_room(own_judge, rooms, monkeypatch):
    monkeypatch.setattr(Runners, "for_candidate", None)
    verdict = own_judge(LARGE, elementwise("tl.relu(x)"))
    assert verdict.outcome == "error" and "has no attribute 'relu'" in verdict.reason
    assert set(rooms) == {"none"} and "rlimits" in verdict.confinement


def with_slow_compiles(condition, burn="while True: pass"):
    """A wrong answer, whose kernels keep the compiler busy if the condition holds."""
    slow = f"import time\n\n\ndef slow(**_):\n    {burn}"
    listen = f"triton.knobs.compilation.listener = slow if {condition} else None"
    return elementwise("x + 1", top=slow, before=listen)


BURNS = {
    "in Triton": "while time.process_time() < 4: pass",
    "in its assembler": "os.system('while :; do :; done')",
    "in a pass, which prints its module": "os.write(2, b'.' * (2 << 20))\n    while True: pass",
    "waiting for a core": "time.sleep(3)",
    "beside other judges": "while time.process_time() < 3: pass",
}


@pytest.mark.parametrize("how", BURNS)
def test_a_kernel_that_compiles_for_longer_than_the_timeout_takes_no_room(rooms, monkeypatch, how):
    monkeypatch.setattr(Lease, "had_company", how == "beside other judges")
    with judge_with(timeout=2) as judge:
        verdict = judge(RELU, with_slow_compiles("x.is_meta", BURNS[how]))
    if not how.startswith("in "):
        assert verdict.outcome == "wrong"
    else:
        assert "compiling one of its kernels timed out after 2 s" in verdict.reason and verdict.outcome == "error"
        assert set(rooms) == {"none"}


@pytest.mark.parametrize(("condition", "outcome"), [("x.data_ptr() >= 0", "error"), ("not x.data_ptr()", "wrong")])
def test_a_slow_compile_that_needs_confirming_is_not_waited_for_twice(rooms, monkeypatch, condition, outcome):
    limits, ask, request = [], Runner.ask, Runners.rehearse
    monkeypatch.setattr(Lease, "had_company", False)
    monkeypatch.setattr("kernel_contract.judge.session._SECONDS_TO_CONFIRM", 6)
    monkeypatch.setattr(Runners, "rehearse", lambda self, asked: request(self, replace(asked, first_limit=1)))
    monkeypatch.setattr(Runner, "ask", lambda *given: limits.append(given[2]) or ask(*given))
    with judge_with(timeout=600) as judge:
        verdict = judge(RELU, with_slow_compiles(condition))
    assert verdict.outcome == outcome and limits[-1] == (6 if outcome == "error" else 600)
    assert ("compiling one of its kernels timed out" in verdict.reason) == (outcome == "error")


def test_the_first_call_does_not_wait_for_a_slow_kernel_of_a_later_one(own_judge, rooms, monkeypatch):
    wait = Runner.wait
    monkeypatch.setattr(Runner, "wait", lambda runner, seconds: wait(runner, 30))
    monkeypatch.setattr(Runner, "_lose", None)
    monkeypatch.setattr(precompiler, "idle_cores", lambda: 3)
    reduced = f"x.numel() < {ROWS * COLS}"
    reply = with_slow_compiles(f"x.is_meta and {reduced}").replace("BLOCK=1024", f"BLOCK=1024 << ({reduced})")
    assert own_judge(LARGE, reply).outcome == "wrong"


def test_kernels_before_a_graph_are_rehearsed(own_judge, rooms):
    once = "triton.knobs.compilation.listener = lambda cache_hit, **_: 1 / (cache_hit or x.is_meta)"
    slowly = "x.is_meta and os.register_at_fork(after_in_child=lambda: __import__('time').sleep(1))"
    reply = elementwise("x + 1", before=f"{once}\n{slowly}", after="return torch.cuda.CUDAGraph() if x.is_meta else y")
    assert own_judge(RELU, reply).outcome == "wrong"


@pytest.mark.parametrize(
    ("body", "launch"),
    [
        ("tl.relu(x)", "try:\n    x.sum().item()\nexcept RuntimeError:\n    other[(1,)](x, 0)"),
        ("tl.static_assert(not N)", "other[(1,)](x, x.is_meta)"),
        ("tl.relu(x)", "if kernel.warmup(x, x, 1, BLOCK=1024, grid=(1,)) is None:\n    other[(1,)](x, 0)"),
        ("tl.relu(x)", "try:\n    x.is_meta and torch.cuda.CUDAGraph()\nfinally:\n    x.is_meta and other[(1,)](x, 0)"),
    ],
    ids=["another path", "other arguments", "no compiled kernel", "no graph"],
)
def test_a_compile_error_that_only_a_rehearsal_meets_is_not_charged(own_judge, rooms, body, launch):
    other = f"@triton.jit\ndef other(x, N: tl.constexpr):\n    {body}"
    assert own_judge(RELU, elementwise("x + 1", top=other, before=launch)).outcome == "wrong"


def test_the_runner_finds_what_was_rehearsed_and_nothing_is_left(own_judge, rooms, monkeypatch):
    found, close = [], Session.close

    def noting(session):
        found.append((len(list(session.runner.scratch.rglob("*.cubin"))), session.rehearsals.folder))
        close(session)

    monkeypatch.setattr(Session, "close", noting)
    once = "triton.knobs.compilation.listener = lambda cache_hit, **_: 1 / (cache_hit or x.is_meta)"
    assert own_judge(RELU, elementwise("x + 1", before=once)).outcome == "wrong"
    assert found[0][0] == 1 and not os.path.lexists(found[0][1])


def test_a_call_that_would_crowd_others_waits_for_its_kernel_first(own_judge, monkeypatch):
    counts, fit = [], Room.fit
    runners, start = [], Rehearsals.start
    monkeypatch.setattr(precompiler, "idle_cores", lambda: 2)
    monkeypatch.setattr(Rehearsals, "start", lambda *given: (start(*given), runners.append(given[1])))
    monkeypatch.setattr(Room, "would_crowd", lambda room, shape: bool(runners))

    def noting(room, shape):
        counts.extend(len(list(each.scratch.rglob("*.cubin"))) for each in runners)
        fit(room, shape)

    monkeypatch.setattr(Room, "fit", noting)
    assert own_judge(RELU, elementwise()).outcome == "pass"
    assert counts[0] == counts[-1] > 1


def test_a_named_baseline_is_compiled_ahead_for_all_judges(monkeypatch, tmp_path):
    monkeypatch.setattr("kernel_contract.judge.findings.cache_folder", lambda: tmp_path)
    source = problem(
        "x.softmax(1)", top="rows, cols = 4, 32\ncontract = {'baseline': 'kernel_contract.demo.right:ModelNew'}"
    )
    oracle = Oracle(Task(Problem("task", source), torch.device("cpu"), "contract"), 0, tf32=False)
    with closing(ForkServer("kernel_contract.runner.main", "", lambda: None)) as server:
        runners, lease = Runners(server, on_gpu=False, strict=False), Lease(None, lambda: None)
        timer = Timer(Track(runners, lease, None, Findings({}), Settings(), lambda: None), None, oracle)
        timer.prepare()
        timer.rehearse()
        assert timer.track.baseline._rehearsal.wait(60).failure is None
        timer.track.baseline.close()
    assert [path.name for path in tmp_path.rglob("*.cubin")] == ["softmax_rows.cubin"]
