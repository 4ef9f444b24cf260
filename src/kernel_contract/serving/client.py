"""A Verifier whose judges are on a server."""

import os
import random
import threading
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import httpx

from kernel_contract.core.brief import Brief
from kernel_contract.core.errors import Unscorable, describe, shorten
from kernel_contract.core.jobs import Answer, Describe, Doctor, GroupSeed, Health, Job, Judged, Verify
from kernel_contract.core.own_reward import RewardLike
from kernel_contract.core.settings import Settings
from kernel_contract.core.verdict import REWARD_VERSIONS, Verdict
from kernel_contract.verifier.desk import Desk
from kernel_contract.verifier.public import Verifier

TOKEN_VARIABLE = "KCONTRACT_TOKEN"
_LONGEST_PAUSE = 5.0
_REPLY_SECONDS = 3600.0  # The server's own limits end a candidate long before this, even behind a full queue.


class RemoteVerifier(Verifier):
    """Stands in for a Verifier. Task files are read here and sent. The settings are the server's, but for `reward`
    and `gates`.

    A full queue is waited out. A server that is away for `patience` seconds gives unscored verdicts.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        reward: RewardLike | None = None,
        gates: Iterable[str] | None = None,
        patience: float = 60.0,
    ) -> None:
        if httpx.URL(url).scheme not in ("http", "https"):
            raise ValueError("the url must begin with http:// or https://")
        new_pool = partial(_HttpPool, url, token, patience)
        self.desk = Desk(Settings(), new_pool, reward, REWARD_VERSIONS[-1], 0, gates, remote=True)


class _HttpPool:
    def __init__(self, url: str, token: str | None, patience: float) -> None:
        token = token or os.environ.get(TOKEN_VARIABLE)
        self._client = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=httpx.Timeout(_REPLY_SECONDS, connect=10),
            limits=httpx.Limits(max_connections=None),
        )
        self._patience, self._closed = patience, threading.Event()
        self._away_since: float | None = None
        self._info: dict[str, Any] = {}

    @property
    def size(self) -> int:
        return int(self._about()["jobs"])

    def _about(self) -> dict[str, Any]:
        self._info = self._info or self._request("GET", "/v1/info")
        return self._info

    def run(self, job: Job[Answer]) -> Answer:
        return cast(Answer, self._answer(job))

    def _answer(self, job: Job[Any]) -> object:
        match job:
            case Doctor():
                return Health(**self._about()["facts"])
            case Describe():
                return Brief(
                    **self._request("POST", "/v1/brief?version=4", {"task": job.name, "reference": job.source})
                )
            case GroupSeed():
                return self._request("POST", "/v1/seed", {"task": job.name, "reference": job.source})["seed"]
            case Verify():
                reply = job.reply.encode(errors="replace").decode()
                batch = {
                    "samples": [{"task": job.name, "reference": job.source, "completion": reply}],
                    "seed": job.seed,
                    **({} if job.gates is None else {"gates": job.gates}),
                }
                return Judged(Verdict(**self._request("POST", "/v1/verify", batch)["verdicts"][0]))
        raise Unscorable(f"a server does not offer {type(job).__name__}")

    def _request(self, method: str, path: str, body: Any = None) -> dict[str, Any]:
        pause = 0.1
        while not self._closed.is_set():
            try:
                response = self._client.request(method, path, json=body)
                if response.status_code < 500:
                    self._away_since = None
                if response.is_success:
                    return dict(response.json())
                cause = f"answered {response.status_code}: {shorten(response.text, 600)}"
                if response.status_code < 500 and response.status_code != 429:
                    raise Unscorable(f"the server {cause}")
                away = response.status_code != 429
            except (httpx.HTTPError, ValueError, RuntimeError) as error:
                away, cause = True, f"cannot be reached: {describe(error, 200)}"
            if away:
                # Shared between calls, so that a dead server costs one wait and not one for each sample.
                since = self._away_since = self._away_since or time.monotonic()
                if time.monotonic() - since >= self._patience and pause > 0.1:
                    raise Unscorable(f"the server {cause}")
            self._closed.wait(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise Unscorable("the verifier was closed")

    def close(self, *, abort: bool = False) -> None:
        self._closed.set()
        self._client.close()
