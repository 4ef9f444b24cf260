"""Start or resume a run folder, as its only writer."""

import os
import secrets
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

from kernel_contract.core.errors import Unscorable
from kernel_contract.core.jobs import Doctor
from kernel_contract.runs.folder import (
    DAMAGED,
    MANIFEST,
    TASKS,
    TRANSCRIPTS,
    VERDICTS,
    Run,
    complete_lines,
    read_manifest,
)
from kernel_contract.runs.journal import Journal, lock_folder, replace_file
from kernel_contract.runs.records import Entry, Manifest, Planned, RunError
from kernel_contract.runs.turns import Turn
from kernel_contract.verifier.public import Verifier

_BINDING = {"profile", "timeout", "baseline", "tf32", "memory_limit_gb", "require_confinement"}


class Writer:
    def __init__(
        self,
        path: Path,
        verifier: Verifier,
        source: dict[str, Any],
        seed: int | None,
        *,
        custom: dict[str, str] | None = None,
        episodes: dict[str, Any] | None = None,
    ) -> None:
        """Raises RunError if the folder holds a run with other settings. Without a seed, its own is kept."""
        self.path, self._verifier = path, verifier
        self._custom, self._episodes = verifier.desk.custom | (custom or {}), episodes or {}
        (path / TASKS).mkdir(parents=True, exist_ok=True)
        self._lock = lock_folder(path)
        try:
            self._open(source, seed)
        except BaseException:
            os.close(self._lock)
            raise

    def _open(self, source: dict[str, Any], seed: int | None) -> None:
        self._stored, verdicts = read_manifest(self.path), self.path / VERDICTS
        if not self._stored and verdicts.exists() and verdicts.stat().st_size:
            raise RunError(f"{self.path} has verdicts and no {MANIFEST}, so it cannot be resumed; use a new folder")
        if self._stored and self._stored.source.get("command") == "run" and self._only_outages():
            self._stored = None  # A wrong model name or option can be put right in the same folder.
        if seed is None:
            seed = self._stored.seed if self._stored else secrets.randbits(53)
        self.manifest = Manifest(
            seed=seed,
            verifier=self._verifier.desk.settings.model_dump(include=_BINDING),
            reward=self._verifier.desk.weights,
            reward_version=self._verifier.desk.reward_version,
            source=source,
            custom=self._custom,
            episodes=self._episodes,
        )
        self._refuse_differences()
        self._verdicts = Journal(verdicts)
        self.run = Run(self.path)

    def _only_outages(self) -> bool:
        if (transcripts := self.path / TRANSCRIPTS).exists() and transcripts.stat().st_size:
            return False
        if (self.path / VERDICTS).exists():
            run = Run(self.path)
            if any(entry.kind != "outage" for entry in run) or run.complaints:
                return False
            replace_file(self.path / VERDICTS, [])
        return True

    def _refuse_differences(self) -> None:
        if self._stored and (differences := self._stored.differences(self.manifest)):
            raise RunError(
                f"{self.path} was started with other settings: {'; '.join(differences)}. "
                "Use the same ones, or a new folder"
            )

    def begin(self, plan: list[Planned]) -> None:
        """Check the machine, and store the manifest. Call it before the first `append`."""
        try:
            facts = self._verifier.desk.run(Doctor())
        except Unscorable as cause:
            raise RunError(f"nothing can be judged: {cause}") from None
        machine = {"device": facts.device, "hardware": facts.hardware}
        machine |= {name: facts.versions[name] for name in ("kernel_contract", "torch", "triton")}
        self.manifest = self.manifest.model_copy(update={"machine": machine, "plan": plan})
        self._refuse_differences()
        replace_file(self.path / MANIFEST, [self.manifest.model_dump_json(by_alias=True).encode()])

    def keep_task(self, digest: str, source: str) -> Path:
        """Candidates are judged on this copy, so a task cannot change under a run, and a replay has it."""
        if not (path := self.run.task_file(digest)).exists():
            replace_file(path, [source.encode()])
        return path

    def append(self, entry: Entry, *, sync: bool = True) -> int:
        return self._verdicts.append(entry.to_json(), sync=sync)

    def resume(
        self, kind: type[Entry] | type[Turn], name: str, redo: Callable[[Any], object] = lambda record: False
    ) -> dict[str | None, int]:
        """Drop a file's records that are to be redone, and give the offsets of the rest by id."""
        kept, unwanted = dict[str | None, int](), set[int]()
        record: Any
        for offset, record in self.run.records(kind, name):
            if redo(record):
                unwanted.add(offset)
            else:
                kept[record.id] = offset
        return self.resume(kind, name) if self.drop(unwanted, name) else kept

    def drop(self, offsets: Collection[int], name: str = VERDICTS) -> bool:
        """Remove these lines so that they can be written again, and set aside those that `run` has found damaged.

        True if there were any, and so other offsets have moved.
        """
        path, complaints, damaged = self.path / name, self.run.complaints, self.run.damaged.pop(name, {})
        if damaged:
            with (self.path / DAMAGED).open("ab") as aside:
                aside.writelines(line for _, offset, line in complete_lines(path) if offset in damaged)
                aside.flush()
                os.fsync(aside.fileno())
            warnings.warn(f"{complaints[0]}. They are kept in {DAMAGED}, and their work is redone", stacklevel=2)
        if not (unwanted := {*offsets, *damaged}):
            return False
        replace_file(path, (line for _, offset, line in complete_lines(path) if offset not in unwanted))
        self._verdicts.close()
        self._verdicts = Journal(self.path / VERDICTS)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._verdicts.close()
        os.close(self._lock)
