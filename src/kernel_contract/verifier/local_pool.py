"""Judges side by side on this machine's GPUs, or on its cores."""

import threading
from collections import Counter
from typing import Any

from kernel_contract.core.jobs import Answer, Job
from kernel_contract.core.probe import Probe
from kernel_contract.core.settings import Settings
from kernel_contract.verifier import machine
from kernel_contract.verifier.member import Member
from kernel_contract.verifier.pool import check_wanted


class LocalPool:
    def __init__(self, settings: Settings, jobs: int | None) -> None:
        kind, _, named = settings.device.partition(":")
        gpus = machine.gpus(settings.device) if jobs != 1 or named else []
        self.size = jobs or machine.room_for_judges(len(gpus))
        places = [(gpus or [0])[number % (len(gpus) or 1)] for number in range(self.size)]
        hazards: dict[int, frozenset[Probe]] = {}
        self._members = [
            Member(settings.model_copy(update={"device": kind, "gpu": gpu, "judges": places.count(gpu)}), hazards)
            for gpu in places
        ]
        self._busy: set[Member] = set()
        self._changed = threading.Condition()

    def run(self, job: Job[Answer]) -> Answer:
        member = self._take(job)
        try:
            check_wanted()
            return member.run(job)
        finally:
            with self._changed:
                self._busy.remove(member)
                self._changed.notify_all()

    def _take(self, job: Job[Any]) -> Member:
        with self._changed:
            self._changed.wait_for(lambda: len(self._busy) < self.size)
            load = Counter(member.settings.gpu for member in self._busy)
            member = min(
                (member for member in self._members if member not in self._busy),
                key=lambda member: (load[member.settings.gpu], -member.warmth.of(job), not member.started),
            )
            self._busy.add(member)
            return member

    def close(self, *, abort: bool = False) -> None:
        with self._changed:
            for member in self._busy if abort else ():
                member.abort()
            self._changed.wait_for(lambda: not self._busy)
            for member in self._members:
                member.dismiss()
        for member in self._members:
            member.close()
