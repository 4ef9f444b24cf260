"""When to start compiling for the probes to come."""

from collections.abc import Iterable, Mapping

from kernel_contract.core.clock import clock
from kernel_contract.core.observation import Observation
from kernel_contract.core.probe import Probe
from kernel_contract.judge import precompiler
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.session import Session

_COMPILING = "compiling and building"
_WORTH_ANOTHER_LOOK = 3.0  # Seconds that the runner has spent compiling by itself.


class Ahead:
    """At once, if cores can be had. If not, a candidate that is slow to compile gets those that fall idle later."""

    def __init__(self, session: Session, oracle: Oracle) -> None:
        self._session, self._oracle, self._task = session, oracle, oracle.task
        self._to_come: list[Probe] = []
        self._seen: Mapping[Probe, Observation] = {}
        self._since = 0.0

    def expect(self, probes: Iterable[Probe], seen: Mapping[Probe, Observation]) -> None:
        """`seen` grows as they are run."""
        with self._task.off_device():
            self._to_come, self._seen = list(probes), seen
            self._start()
        self._since = clock.spent_on(_COMPILING)

    def between_probes(self) -> None:
        if self._to_come and clock.spent_on(_COMPILING) - self._since > _WORTH_ANOTHER_LOOK:
            self._start()

    def stop(self) -> None:
        self._to_come = []
        self._session.rehearsals.stop(self._session.runner)

    def _start(self) -> None:
        if cores := precompiler.cores_for(self._task):
            winners = {name: at for each in self._seen.values() for name, at in each.conduct.winners.items()}
            left, self._to_come = [probe for probe in self._to_come if probe not in self._seen], []
            with self._task.off_device():
                request = precompiler.request(self._oracle, self._session.candidate.entry, left, winners, cores)
                self._session.rehearsals.start(self._session.runner, request)
