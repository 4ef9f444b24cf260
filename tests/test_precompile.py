"""Kernels are compiled ahead on idle cores. The judge runs in this process, so that the test can wait for that."""

import time
from contextlib import closing, contextmanager

import pytest
import torch
from sources import elementwise, problem

from kernel_contract.core.settings import Settings
from kernel_contract.judge import precompiler
from kernel_contract.judge.judge import Judge
from kernel_contract.judge.session import Session
from kernel_contract.sandbox import usage
from kernel_contract.sandbox.fork_server import ForkServer

RELU = problem("torch.relu(x)", top="rows, cols = 4, 32")


@pytest.fixture(scope="module")
def own_judge():
    with closing(ForkServer("kernel_contract.runner.main", "0" * torch.cuda.is_available(), lambda: None)) as server:
        yield Judge(Settings(baseline="none", memory_limit_gb=2), server)


@pytest.fixture
def compiled(monkeypatch):
    """Counts kernels before the precompiler starts, when it has ended, and after the gates."""
    counts, real = [], Session.precompiling

    @contextmanager
    def waiting(session, *arguments):
        def count():
            counts.append(len(list(session.runner.scratch.rglob("*.cubin"))))

        count()
        with real(session, *arguments):
            deadline = time.monotonic() + 60
            while time.sleep(0.5) or usage.members(session.runner.companion.pid):
                assert time.monotonic() < deadline
                session.runner.companion.watch()
            count()
            yield
        count()

    monkeypatch.setattr(precompiler, "idle_cores", lambda: 2)
    monkeypatch.setattr(Session, "precompiling", waiting)
    return counts


def test_the_gates_find_their_kernels_compiled(own_judge, compiled):
    assert own_judge.verify("relu", RELU, elementwise(), 1, None)["outcome"] == "pass"
    before, ahead, after = compiled
    assert before < ahead == after


def test_a_precompiler_past_its_memory_limit_is_ended_and_costs_the_candidate_nothing(own_judge, compiled):
    hoard = "if x.is_meta: held = b'1' * (2 << 30); __import__('time').sleep(600)"
    assert own_judge.verify("relu", RELU, elementwise(before=hoard), 1, None)["outcome"] == "pass"
    before, ahead, after = compiled
    assert before == ahead < after
