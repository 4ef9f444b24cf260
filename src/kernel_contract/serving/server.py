"""Run the app until a signal, and then let the work in hand finish."""

import socket
import time
from types import FrameType

import uvicorn

from kernel_contract.serving.app import create_app
from kernel_contract.serving.work import Work
from kernel_contract.verifier.public import Verifier

_POLL_SECONDS = 2.0  # After the last verdict, for clients that poll to collect it.


class _Server(uvicorn.Server):
    """The first signal stops new work, and results are still served. A second one, or the deadline, ends it all."""

    def __init__(self, config: uvicorn.Config, work: Work, grace: float) -> None:
        super().__init__(config)
        self._work, self._grace, self._deadline, self._linger = work, grace, 0.0, 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._deadline = 0.0 if self._work.closing else time.monotonic() + self._grace
        self._work.closing = True

    async def on_tick(self, counter: int) -> bool:
        now = time.monotonic()
        if self._work.held:
            self._linger = now + _POLL_SECONDS
        return await super().on_tick(counter) or (self._work.closing and now > min(self._deadline, self._linger))


def serve(
    verifier: Verifier, listener: socket.socket, *, token: str | None, queue: int, most_bytes: int, grace: float
) -> None:
    # More threads than judges, so that cached verdicts and repeats do not wait behind others.
    work = Work(min(4 * verifier.jobs, queue), queue)
    try:
        app = create_app(verifier, work, token=token, most_bytes=most_bytes)
        config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=1, ws="none")
        _Server(config, work, grace).run([listener])
    finally:
        work.close()
        verifier.desk.close(abort=True)
