"""Judges on a Ray cluster: one station for each GPU, or for each node if it has none."""

import math
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernel_contract.core.errors import Unscorable, describe
from kernel_contract.core.jobs import Answer, Job
from kernel_contract.core.settings import Settings
from kernel_contract.verifier import machine
from kernel_contract.verifier.local_pool import LocalPool
from kernel_contract.verifier.pool import Warmth, check_wanted

_ANY_NODE = ""
_START_SECONDS = 60.0
_SURVEY_SECONDS = 30.0
_MOST_LOSSES = 3  # For one call, which may itself be what brings nodes down.
_REMEMBERED_TASKS = 256


class _Judges:
    """The actor. Ray shows it its own GPU alone."""

    def __init__(self, settings: Settings, jobs: int | None, share: float) -> None:
        on_gpu = settings.device == "cuda"
        self._pool = LocalPool(settings, jobs or machine.room_for_judges(int(on_gpu), share))

    def size(self) -> int:
        return self._pool.size

    def run(self, job: Job[Answer]) -> Answer | Unscorable:
        """Raised, it would look like the loss of a node."""
        try:
            return self._pool.run(job)
        except Unscorable as cause:
            return Unscorable(str(cause))

    def close(self) -> None:
        self._pool.close()


def _knock(address: str) -> None:
    """Ray itself would try a dead address for many minutes."""
    if (target := urlsplit(address if "://" in address else f"//{address}")).port:
        socket.create_connection((target.hostname, target.port), 10).close()


@dataclass(eq=False)
class _Station:
    actor: Any
    size: int
    busy: int = 0
    warmth: Warmth = field(default_factory=lambda: Warmth(_REMEMBERED_TASKS))


class RayPool:
    def __init__(self, settings: Settings, jobs: int | None, address: str, gpus: int | None = None) -> None:
        """`jobs` is for the whole cluster. It takes at most `gpus` of the GPUs, and leaves the rest to others."""
        if ":" in settings.device:
            raise Unscorable("on a Ray cluster the device is auto, cpu or cuda: Ray assigns the GPUs")
        try:
            if not ray.is_initialized():
                _knock(address)
                ray.init(address, log_to_driver=False, logging_level="WARNING")
        except (OSError, ValueError, RuntimeError) as error:
            raise Unscorable(f"the Ray cluster at {address} cannot be reached: {describe(error, 300)}") from None
        if settings.device == "auto":
            settings = settings.model_copy(update={"device": "cuda" if ray.cluster_resources().get("GPU") else "cpu"})
        self._settings, self._most_gpus = settings, gpus if settings.device == "cuda" else None
        self._jobs_each = jobs and math.ceil(jobs / max(len(self._places()), 1))
        self._stations: dict[tuple[str, int], _Station] = {}
        self._changed, self._surveying = threading.Condition(), threading.Lock()
        self._closed = False
        self._survey()
        if not self._stations:
            raise Unscorable(f"the Ray cluster has no free {'GPU' if settings.device == 'cuda' else 'node'}")
        self.size = sum(station.size for station in self._stations.values())

    def _places(self) -> dict[tuple[str, int], float]:
        """Each station's node and number there, and its share of the node."""
        places: dict[tuple[str, int], float] = {}
        for node in ray.nodes():
            resources = node["Resources"] if node["Alive"] else {}
            count = int(resources.get("GPU", 0) if self._settings.device == "cuda" else bool(resources.get("CPU")))
            places |= {(node["NodeID"], number): 1 / count for number in range(count)}
        if self._most_gpus and self._most_gpus < len(places):  # Ray knows which ones are free.
            return {(_ANY_NODE, number): min(places.values()) for number in range(self._most_gpus)}
        return places

    def _survey(self) -> None:
        """Start a station wherever there is none: at first, after a loss, and on nodes that have joined."""
        starting: dict[tuple[str, int], Any] = {}
        for place, share in self._places().items():
            if place not in self._stations and len(self._stations) + len(starting) < (self._most_gpus or math.inf):
                actor = (
                    ray.remote(_Judges)
                    .options(
                        num_cpus=0,
                        num_gpus=int(self._settings.device == "cuda"),
                        max_concurrency=256,
                        scheduling_strategy=None
                        if place[0] == _ANY_NODE
                        else NodeAffinitySchedulingStrategy(place[0], soft=False),
                    )
                    .remote(self._settings, self._jobs_each, share)
                )
                starting[place] = actor, actor.size.remote()
        deadline = time.monotonic() + _START_SECONDS
        for place, (actor, size) in starting.items():
            try:
                station = _Station(actor, ray.get(size, timeout=max(deadline - time.monotonic(), 0.1)))
            except RayError:  # Someone else has the GPU, or the node has just gone.
                ray.kill(actor)
                continue
            with self._changed:
                self._stations[place] = station
                self._changed.notify_all()
        self._surveyed = time.monotonic()

    def _survey_if_due(self) -> None:
        """In the background while there is any station to work on."""

        def survey() -> None:
            with self._surveying, suppress(RayError):
                if not self._closed and (not self._stations or time.monotonic() > self._surveyed + _SURVEY_SECONDS):
                    self._survey()

        if not self._stations:
            survey()
        elif time.monotonic() > self._surveyed + _SURVEY_SECONDS and not self._surveying.locked():
            threading.Thread(target=survey, daemon=True).start()

    def run(self, job: Job[Answer]) -> Answer:
        """A lost station's work is given to another. Only the answer that comes back here counts, so it counts once."""
        for _ in range(_MOST_LOSSES):
            self._survey_if_due()
            if not (station := self._take(job)):
                continue
            try:
                check_wanted()
                answer: Answer | Unscorable = ray.get(station.actor.run.remote(job))
            except RayError:
                self._drop(station)
                continue
            finally:
                with self._changed:
                    station.busy -= 1
                    self._changed.notify_all()
            if isinstance(answer, Unscorable):
                raise answer
            return answer
        raise Unscorable("the verifier was closed" if self._closed else "the Ray cluster lost every node that took it")

    def _take(self, job: Job[Any]) -> _Station | None:
        def free() -> list[_Station]:
            return [station for station in self._stations.values() if station.busy < station.size]

        with self._changed:
            self._changed.wait_for(lambda: free() or not self._stations)
            station = min(free(), key=lambda each: (-each.warmth.of(job), each.busy / each.size), default=None)
            if station:
                station.busy += 1
                station.warmth.add(job)
            return station

    def _drop(self, lost: _Station) -> None:
        with self._changed:
            self._stations = {place: station for place, station in self._stations.items() if station is not lost}
            self._changed.notify_all()
        ray.kill(lost.actor)

    def close(self, *, abort: bool = False) -> None:
        self._closed = True
        with self._changed:
            self._changed.wait_for(lambda: abort or not any(station.busy for station in self._stations.values()))
            stations = list(self._stations.values())
        if ray.is_initialized():
            if stations and not abort:
                ray.wait([station.actor.close.remote() for station in stations], num_returns=len(stations), timeout=30)
            for station in stations:
                self._drop(station)
