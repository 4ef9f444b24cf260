"""A GPU's scheduler, in a small process of its own. The first judge starts it, and it ends after the last has gone."""

import select
import socket
import time
from contextlib import suppress

from kernel_contract.sandbox import wire
from kernel_contract.scheduler.policy import Claim, Notice, Scheduler

MOST_BYTES = 4096  # Of a message.
_TICK_SECONDS = 0.1


def main(channel: socket.socket) -> None:
    """The channel brings the listening socket. Its sender is already waiting there."""
    listener = socket.socket(fileno=wire.receive(channel)[1][0])
    scheduler, poller = Scheduler(), select.poll()
    poller.register(listener, select.POLLIN)
    judges: dict[int, socket.socket] = {}
    told: dict[int, tuple[int, Notice]] = {}
    claims: dict[int, int] = {}  # How many each judge has made, so that it can tell which one a notice is about.

    def drop(who: int) -> None:
        poller.unregister(who)
        judges.pop(who).close()
        told.pop(who, None)
        scheduler.leave(who)

    while True:
        waiting = not all(notice.granted for _, notice in told.values())
        for who, _ in poller.poll(1000 * _TICK_SECONDS if waiting else None):
            if who == listener.fileno():
                judge = listener.accept()[0]
                judge.setblocking(False)
                judges[judge.fileno()], claims[judge.fileno()] = judge, 0
                poller.register(judge, select.POLLIN)
                continue
            try:
                scheduler.claim(who, Claim.model_validate_json(judges[who].recv(MOST_BYTES)), time.monotonic())
                claims[who] += 1
            except (OSError, ValueError):  # It has gone, however it went, and all that it held is free.
                drop(who)
        if not judges:
            return
        for who, notice in scheduler.decide(time.monotonic()).items():
            if told.get(who) != (claims[who], notice):
                with suppress(OSError):  # One that does not read is told again later.
                    judges[who].send(f"{claims[who]} {notice.model_dump_json()}".encode())
                    told[who] = claims[who], notice
