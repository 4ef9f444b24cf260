"""The order in which a batch's work starts."""

import threading
import time
from collections import Counter

import pytest

from kernel_contract.core.jobs import Verify
from kernel_contract.core.settings import Settings
from kernel_contract.verifier.local_pool import LocalPool
from kernel_contract.verifier.member import Member
from kernel_contract.verifier.parallel import by_group


def test_a_group_of_rollouts_meets_few_judges(monkeypatch):
    met = set()

    def run(member, job):
        member.warmth.add(job)
        met.add((member, job.source))
        time.sleep(0.002)
        return job.reply

    monkeypatch.setattr(Member, "run", run)
    pool = LocalPool(Settings(device="cpu"), 4)
    jobs = [Verify("", f"task {n // 8}", 0, str(n)) for n in range(64)]
    assert by_group(pool.run, jobs, 4, lambda job: job.source) == [job.reply for job in jobs]
    assert len(met) <= 20  # In their own order they meet 32, and 8 is the least.


def test_one_group_alone_gets_every_thread():
    together = threading.Barrier(4, timeout=30)
    assert Counter(by_group(lambda _: together.wait(), range(8), 4, lambda _: "task")) == {0: 2, 1: 2, 2: 2, 3: 2}


def test_an_error_ends_the_batch():
    started = []
    with pytest.raises(ZeroDivisionError):
        by_group(lambda n: started.append(n) or 1 / (n - 2), range(100), 1, lambda n: n)
    assert started == [0, 1, 2]
