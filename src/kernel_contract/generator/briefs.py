"""What the prompts of generated tasks state, read from their folders. A judge takes a fifth of a second for each."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from kernel_contract.core.brief import Brief
from kernel_contract.core.candidate import digest_of
from kernel_contract.generator import index
from kernel_contract.runs.folder import complete_lines
from kernel_contract.verifier.public import Verifier


class Briefs:
    """A stored one is used only for an unchanged file, and only if a judge agrees with the first."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier, self._lines = verifier, cache(_lines)
        self._sample: Brief | None = None
        self._agrees = False

    def stored(self, task: str, source: str) -> Brief | None:
        """Raises Unscorable."""
        folder, file = os.path.split(task)
        with suppress(KeyError, ValidationError):
            row = index.Checked.model_validate_json(self._lines(folder)[file])
            if row.digest == digest_of(source):
                return self._under_its_settings(task, row.brief(source))
        return None

    def _under_its_settings(self, task: str, brief: Brief) -> Brief | None:
        if self._sample is None:
            self._sample = self._verifier.desk.describe(task)
            self._agrees = index.stated(self._sample) == index.stated(brief)
        own = {name: getattr(self._sample, name) for name in index.OF_THE_VERIFIER}
        return replace(brief, **own) if self._agrees else None


def _lines(folder: str) -> dict[str, bytes]:
    """By file. They are parsed when they are needed."""
    with suppress(OSError):
        lines = (line for _, _, line in complete_lines(Path(folder, index.FILE)) if line.startswith(b'{"file":"'))
        return {line.split(b'"', 4)[3].decode(errors="replace"): line for line in lines}
    return {}
