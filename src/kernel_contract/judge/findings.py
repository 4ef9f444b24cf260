"""Measurements that hold for a card and a set of versions. They are made once, and kept on disk for every judge."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache
from pydantic import BaseModel, ValidationError

from kernel_contract.core.cache_folder import cache_folder, keep_newest

Finding = TypeVar("Finding", bound=BaseModel)
_MOST_KNOWN, _MOST_COMPILED = 4096, 1024


class Findings:
    """Where the folder cannot be written, they last as long as the judge."""

    def __init__(self, machine: Any) -> None:
        self._machine, self._folder = machine, cache_folder()
        self._known = LRUCache[Path, Any](_MOST_KNOWN)

    def _path(self, kind: type[BaseModel], key: object) -> Path:
        name = hashlib.sha256(json.dumps([self._machine, key], sort_keys=True).encode()).hexdigest()[:32]
        return self._folder / f"{kind.__name__.lower()}-{name}.json"

    def get(self, kind: type[Finding], key: object) -> Finding | None:
        if (path := self._path(kind, key)) not in self._known:
            with suppress(OSError):
                try:
                    self._known[path] = kind.model_validate_json(path.read_bytes())
                except ValidationError:
                    path.unlink()
        return self._known.get(path)

    def keep(self, key: object, finding: Finding) -> Finding:
        """Gives the one that stands. The first to be stored does, so that a group of rollouts has one bar."""
        path = self._path(type(finding), key)
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._folder) as draft:
                print(finding.model_dump_json(), file=draft, flush=True)
                os.link(draft.name, path)
        self._known[path] = standing = self.get(type(finding), key) or finding
        return standing

    def compile_cache(self, task_digest: str) -> str | None:
        """One for each task, so that those of old tasks can go."""
        if folder := self.subfolder(f"inductor/{task_digest}"):
            with suppress(OSError):
                os.utime(folder)
            keep_newest(Path(folder).parent, _MOST_COMPILED)
        return folder

    def subfolder(self, name: str) -> str | None:
        with suppress(OSError):
            (folder := self._folder / name).mkdir(parents=True, exist_ok=True)
            return str(folder) if os.access(folder, os.W_OK) else None
        return None
