"""What a run folder says about one of its tasks."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernel_contract.core.candidate import digest_of
from kernel_contract.runs.folder import Run
from kernel_contract.runs.records import Entry, Planned
from kernel_contract.tasks.catalog import level_by_folder
from kernel_contract.tasks.families import classify

FACETS = ("level", "family", "split")


class TaskFacts(NamedTuple):
    key: str  # The digest of its source, without the blanks around it.
    name: str
    level: int | None
    family: str
    split: str
    file: Path  # The run's copy, which may be absent.


def source_in(file: Path) -> str:
    with suppress(OSError, ValueError):
        return file.read_text(encoding="utf-8")
    return ""


def facts_of(run: Run, given: Entry | Planned) -> TaskFacts:
    source = source_in(file := run.task_file(given.task_digest or ""))
    about = given if isinstance(given, Entry) else classify(source)
    # Older verdicts have no level.
    declared = about.level or (classify(source).level if "contract" in source else None)
    key = digest_of(source.strip() + "\n") if source else given.task_digest or given.task
    return TaskFacts(
        key, given.task, declared or level_by_folder(given.task), about.family or "other", given.split, file
    )
