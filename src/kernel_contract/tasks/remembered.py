"""What the files of a large folder declare, kept in the cache folder by their content. Parsing each is slow."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from kernel_contract.core.cache_folder import cache_folder
from kernel_contract.core.candidate import digest_of
from kernel_contract.tasks.declared import Declared

_LEAST_FILES = 200
_STORED = TypeAdapter(dict[str, Declared])


class Remembered:
    def __init__(self, folder: str) -> None:
        self._folder, self._seen = folder, dict[str, Declared]()

    @cached_property
    def _path(self) -> Path:
        return cache_folder() / "listings" / f"{digest_of(str(Path(self._folder).absolute()))}.json"

    @cached_property
    def _stored(self) -> dict[str, Declared]:
        with suppress(OSError, ValidationError):
            return _STORED.validate_json(self._path.read_bytes())
        return {}

    def get(self, text: bytes, task: str, parse: Callable[[str], Declared]) -> Declared:
        key = hashlib.sha256(text).hexdigest()[:24]
        self._seen[key] = self._stored.get(key) or parse(task)
        return self._seen[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if len(self._seen) >= _LEAST_FILES and self._seen.keys() - self._stored.keys():
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                (draft := self._path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(self._seen))
                draft.replace(self._path)
