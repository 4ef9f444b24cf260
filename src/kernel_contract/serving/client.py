"""A Verifier whose judges are on a server."""

import os
import random
import threading
import time
from typing import Any

import httpx

from kernel_contract.core.brief import Brief
from kernel_contract.core.errors import Unscorable, describe, shorten
from kernel_contract.core.reward import Reward
from kernel_contract.core.verdict import Verdict
from kernel_contract.pool.local import Pool
from kernel_contract.pool.verifier import Verifier
from kernel_contract.tasks.catalog import TaskLike

TOKEN_VARIABLE = "KCONTRACT_TOKEN"
_LONGEST_PAUSE = 5.0
_REPLY_SECONDS = 3600.0  # The server's own limits end a candidate long before this, even behind a full queue.


class RemoteVerifier(Verifier):
    """Stands in for a Verifier. Task files are read here and sent. The settings are the server's, but for `reward`.

    A full queue is waited out. A server that is away for `patience` seconds gives unscored verdicts.
    """

    def __init__(
        self, url: str, *, token: str | None = None, reward: Reward | None = None, patience: float = 60.0
    ) -> None:
        if httpx.URL(url).scheme not in ("http", "https"):
            raise ValueError("the url must begin with http:// or https://")
        super().__init__(reward=reward)
        self._url, self._token, self._patience, self._own_reward = url, token, patience, reward is not None

    def _new_pool(self) -> Pool:
        return _HttpPool(self._url, self._token or os.environ.get(TOKEN_VARIABLE), self._patience)

    def _verdict(self, task: TaskLike, seed: int, fields: dict[str, Any]) -> Verdict:
        verdict = super()._verdict(task, seed, fields)
        from_server = "reward" in fields and not self._own_reward
        return verdict.model_copy(update={"reward": fields["reward"]}) if from_server else verdict


class _HttpPool:
    def __init__(self, url: str, token: str | None, patience: float) -> None:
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

    def call(self, method: str, *arguments: Any) -> Any:
        if method == "doctor":
            return self._about()["facts"]
        task = {"task": arguments[0], "reference": arguments[1]}
        if method == "brief":
            return Brief(**self._request("POST", "/v1/brief?version=2", task))
        if method != "verify":
            raise Unscorable(f"a server does not offer {method}")
        batch = {
            "samples": [task | {"completion": arguments[2].encode(errors="replace").decode()}],
            "seed": arguments[3],
        }
        (fields,) = self._request("POST", "/v1/verify", batch)["verdicts"]
        return {name: value for name, value in fields.items() if name != "task"}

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
