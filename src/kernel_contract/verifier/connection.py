"""The caller's end of a judge process."""

import os
import pickle
import socket
import subprocess
import tempfile
import weakref
from contextlib import suppress
from typing import IO

from kernel_contract.core.clock import Elapsed
from kernel_contract.core.cures import with_cure
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.jobs import Answer, Job
from kernel_contract.core.probe import Hazards, Probe
from kernel_contract.core.settings import Settings
from kernel_contract.sandbox import wire
from kernel_contract.sandbox.grants import WHOLE_BLOCKS
from kernel_contract.sandbox.launch import last_output, launch

_START_SECONDS = 300
_MIN_SILENCE_SECONDS = 45


class JudgeLost(Unscorable):
    """The judge process failed and has been ended. A new one may do better."""

    def __init__(self, cause: str, probes: frozenset[Probe] = frozenset()) -> None:
        super().__init__(cause)
        self.probes = probes  # On which the reference faulted. It is pickled with the exception.


def _stop(process: "subprocess.Popen[bytes]", channel: socket.socket, log: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # A forked copy of the caller must leave the judge alone.
        with suppress(OSError):
            wire.send(channel, pickle.dumps(None))
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()
    channel.close()
    log.close()


class Connection:
    def __init__(self, settings: Settings) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        self._process, self._channel = launch("kernel_contract.verifier.worker", self._log, WHOLE_BLOCKS | os.environ)
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _stop, self._process, self._channel, self._log, self._owner)
        self._silence = max(settings.timeout, _MIN_SILENCE_SECONDS)
        self._patience: float = _START_SECONDS
        self._channel.settimeout(_START_SECONDS)
        wire.send(self._channel, pickle.dumps(settings))

    @property
    def usable(self) -> bool:
        return self._finalizer.alive and os.getpid() == self._owner and self._process.poll() is None

    def run(self, job: Job[Answer], hazards: Hazards) -> Answer:
        try:
            wire.send(self._channel, pickle.dumps((job, hazards)))
            answer: Answer | Unscorable | None = None
            while answer is None:
                self._await_message()
                answer, self._patience = pickle.loads(wire.receive(self._channel)[0]), self._silence
        except TimeoutError:
            self._kill()
            raise Unscorable(f"the problem's own code made no progress for {self._silence:.0f} s") from None
        except (EOFError, OSError):
            output = last_output(self._log)
            self._kill()
            cause = f"the judge process died with status {self._process.returncode}: {output}"
            raise JudgeLost(with_cure(cause)) from None
        except BaseException:  # An interrupt: the answer, when it came, would be taken for the next call's.
            self._kill()
            raise
        if isinstance(answer, JudgeLost):
            self.close()
        if isinstance(answer, Unscorable):
            raise answer
        return answer

    def _await_message(self) -> None:
        elapsed = Elapsed()
        while not wire.is_ready(self._channel, 0.5):
            if elapsed.read() > self._patience:
                raise TimeoutError

    def dismiss(self) -> None:
        if self.usable:
            with suppress(OSError):
                wire.send(self._channel, pickle.dumps(None))

    def interrupt(self) -> None:
        self._process.kill()

    def _kill(self) -> None:
        self._process.kill()
        self.close()

    def close(self) -> None:
        self._finalizer()
