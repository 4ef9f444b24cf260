"""Kernels are compiled ahead on idle cores. The judge runs in this process, so that the test can wait for that."""

import time
from contextlib import closing

import pytest
import torch
from sources import elementwise, problem

from kernel_contract.core.jobs import Verify
from kernel_contract.core.settings import Settings
from kernel_contract.judge import precompiler
from kernel_contract.judge.judge import Judge
from kernel_contract.judge.memory import Room
from kernel_contract.judge.session import Session
from kernel_contract.sandbox import usage
from kernel_contract.sandbox.fork_server import ForkServer
from kernel_contract.sandbox.process import Runner

RELU = problem("torch.relu(x)", top="rows, cols = 4, 32")
ROWS = 4096 if torch.cuda.is_available() else 64
LARGE = problem("torch.relu(x)", top=f"rows, cols = {ROWS}, 2048")


@pytest.fixture(scope="module")
def own_judge():
    with closing(ForkServer("kernel_contract.runner.main", "0" * torch.cuda.is_available(), lambda: None)) as server:
        judge = Judge(Settings(baseline="none", memory_limit_gb=2), server)
        yield lambda task, reply: judge.run(Verify("task", task, 1, reply)).verdict


@pytest.fixture
def compiled(monkeypatch):
    """Counts kernels before the precompiler starts, when it has ended, and after the gates."""
    counts, start, close = [], Session.precompile, Session.close

    def count(session):
        counts.append(len(list(session.runner.scratch.rglob("*.cubin"))))

    def waiting(session, probes, winners, cores):
        counts.clear()
        count(session)
        start(session, probes, winners, cores)
        deadline = time.monotonic() + 60
        while time.sleep(0.2) or usage.members(session.runner.companion.pid):
            assert time.monotonic() < deadline
            session.runner.companion.watch()
        count(session)

    monkeypatch.setattr(precompiler, "idle_cores", lambda: 2)
    monkeypatch.setattr(Session, "precompile", waiting)
    monkeypatch.setattr(Session, "close", lambda session: (count(session), close(session)))
    return counts


def test_the_gates_find_their_kernels_compiled(own_judge, compiled):
    assert own_judge(RELU, elementwise()).outcome == "pass"
    before, ahead, after = compiled
    assert before < ahead == after


@pytest.mark.slow
def test_a_precompiler_past_its_memory_limit_is_ended_and_costs_the_candidate_nothing(own_judge, compiled, monkeypatch):
    lost, lose = [], Runner._lose
    monkeypatch.setattr(Runner, "_lose", lambda runner, reason: lost.append(reason) or lose(runner, reason))
    hoard = "if x.is_meta: __import__('signal').alarm(0); held = b'1' * (2 << 30); __import__('time').sleep(600)"
    assert own_judge(RELU, elementwise(before=hoard)).outcome == "pass"
    assert "host memory limit" in lost[0]


@pytest.fixture
def rooms(monkeypatch):
    """The sizes that stages ask room for, on a task whose memory is scarce."""
    asked, real = [], Room.__init__

    def scarce(room, *arguments, **options):
        real(room, *arguments, **options)
        room.scarce = True

    monkeypatch.setattr(Room, "__init__", scarce)
    monkeypatch.setattr(Room, "hold", lambda room, size, release: asked.append(size))
    return asked


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [(elementwise("tl.relu(x)"), "has no attribute 'relu'"), (elementwise(before="x.shape[5]"), "IndexError")],
    ids=["kernel", "python"],
)
def test_code_that_does_not_build_never_waits_for_full_size(own_judge, rooms, candidate, cause):
    verdict = own_judge(LARGE, candidate)
    assert verdict.outcome == "error" and cause in verdict.reason
    assert "full" not in rooms


@pytest.mark.parametrize("before", ["x.max().item()", f"assert not x.is_meta and x.shape == ({ROWS}, 2048), x.shape"])
def test_an_error_of_the_rehearsal_or_of_the_smaller_size_is_not_charged(own_judge, rooms, before):
    assert own_judge(LARGE, elementwise("x + 1", before=before)).outcome == "wrong"
    assert rooms[-2:] == ["reduced", "full"]
