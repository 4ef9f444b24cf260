import contextlib
import threading
import time
import uuid
from pathlib import Path

import pytest
import torch
from sources import elementwise

from kernel_contract import Verifier
from kernel_contract.pool.parallel import Pool
from kernel_contract.sandbox.lease import Lease


def test_a_reservation_waits_until_there_is_room():
    gpu, events = uuid.uuid4().hex, []
    first, second, third = (Lease(gpu, lambda: None) for _ in range(3))

    def alone():
        with third.reserve(1):
            events.append(("admitted", third.shared))

    waiting = threading.Thread(target=alone)
    with first.reserve(0.5), second.reserve(0.0001):
        waiting.start()
        waiting.join(0.3)
        events.append(("leaving", first.shared))
    waiting.join()
    for path in Path("/tmp").glob(f"kcontract-{gpu}.*"):
        path.unlink()
    assert events == [("leaving", True), ("admitted", False)]


def test_a_pool_keeps_order_and_gives_each_member_one_item_at_a_time():
    busy = set()

    def work(member, number):
        assert member not in busy
        busy.add(member)
        time.sleep(0.001 * (number % 3))
        busy.remove(member)
        return number

    with Pool(Verifier(), 3) as pool:
        assert list(pool.map(work, range(500))) == list(range(500))


@pytest.mark.gpu
def test_memory_that_ran_out_beside_a_neighbour_is_not_charged(verifier, relu):
    assert verifier.verify(relu, elementwise()).outcome == "pass"
    with contextlib.ExitStack() as neighbour:
        neighbour.enter_context(Lease(str(torch.cuda.get_device_properties(0).uuid), lambda: None).reserve(0.01))
        until = time.time() + 8
        threading.Timer(8.5, neighbour.pop_all().close).start()
    starved = f"if __import__('time').time() < {until}: x.new_empty(2**40)"
    verdict = verifier.verify(relu, elementwise(before=starved))
    assert verdict.outcome == "pass", verdict.reason
