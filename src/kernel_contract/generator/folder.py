"""Fill a folder with sound tasks, going on from where an earlier call stopped."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.errors import BadOption, Unscorable
from kernel_contract.core.jobs import Doctor
from kernel_contract.generator import index
from kernel_contract.generator.candidates import Candidate, Candidates, Selection
from kernel_contract.generator.index import Checked, Heading
from kernel_contract.runs.journal import Journal, lock_folder, replace_file
from kernel_contract.tasks.catalog import InlineTask
from kernel_contract.verifier.parallel import in_order
from kernel_contract.verifier.public import Verifier

_CHECK_SEED = 0  # As `check-task` has it.


@dataclass
class Tally:
    kept: int = 0
    structures: set[str] = field(default_factory=set)
    dropped: Counter[str] = field(default_factory=Counter)  # By cause.


def generate(
    verifier: Verifier,
    out: Path,
    count: int,
    seed: int,
    selection: Selection,
    *,
    on_start: Callable[[int], None] = lambda found: None,
    on_kept: Callable[[], None] = lambda: None,
) -> Tally:
    """`on_start` is told how many tasks were there already. The tally is short of `count` if the selection is spent."""
    heading = Heading(
        seed=seed,
        families=sorted({*selection.families}),
        levels=sorted({*selection.levels}),
        splits=sorted({*selection.splits}),
        excluded=digest_of(repr(sorted(selection.excluded))),
    )
    _earlier(out, heading, count)  # Composing can take a minute, and a refusal need not wait for that.
    stream = iter(Candidates(seed, selection))
    if len(first := list(islice(stream, count))) < count:
        raise BadOption(f"this selection can give at most {len(first):,} distinct tasks, and {count:,} were asked for")
    _check_judges(verifier)
    with ExitStack() as stack:
        out.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, lock_folder(out))
        earlier, tally = _earlier(out, heading, count), Tally()
        journal = stack.enter_context(closing(Journal(out / index.FILE)))
        if not (out / index.FILE).stat().st_size:
            journal.append(heading.model_dump_json(by_alias=True))
        candidates = chain(first, stream)
        for row, candidate in zip(earlier, candidates, strict=False):
            if row.digest != digest_of(candidate.source):
                raise BadOption(f"{out} was started by a release that composes other tasks; use a new folder")
            _take(out, candidate, row, tally)
        on_start(tally.kept)
        checked = stack.enter_context(closing(_checked(verifier, candidates)))
        for candidate, row in checked if tally.kept < count else ():
            journal.append(row.model_dump_json(exclude_defaults=True), sync=False)
            if _take(out, candidate, row, tally):
                on_kept()
            if tally.kept == count:
                break
    return tally


def _earlier(out: Path, heading: Heading, count: int) -> list[Checked]:
    stored, rows = index.read(out)
    if not stored and out.exists() and any(path.name != index.FILE and path.name[0] != "." for path in out.iterdir()):
        raise BadOption(f"{out} already holds other files; use a new or empty folder")
    if stored and (other := [name for name, value in stored if value != getattr(heading, name)]):
        was = "other exclusions" if other[0] == "excluded" else f"{other[0]} {getattr(stored, other[0]) or 'unset'}"
        raise BadOption(f"{out} was started with {was}; use the same options, or a new folder")
    if (held := sum(not row.faults for row in rows)) > count:
        raise BadOption(
            f"{out} already holds {held:,} tasks, and none is removed; ask for as many, or use a new folder"
        )
    return rows


def _take(out: Path, candidate: Candidate, row: Checked, tally: Tally) -> bool:
    """A file that is missing is written again, and one that was edited is left."""
    tally.dropped.update([*candidate.passed_over, *(fault.kind for fault in row.faults[:1])])
    if not row.faults:
        tally.kept += 1
        tally.structures.add(row.structure)
        if not (out / row.file).exists():
            replace_file(out / row.file, [candidate.source.encode()])
    return not row.faults


def _check_judges(verifier: Verifier) -> None:
    try:
        verifier.desk.run(Doctor())
    except Unscorable as cause:
        raise BadOption(f"no task can be checked: {cause}") from None


def _checked(verifier: Verifier, candidates: Iterator[Candidate]) -> Generator[tuple[Candidate, Checked], None, None]:
    ended = threading.Event()  # From then on the verifier may be closed, and a new job would start it again.

    def check(candidate: Candidate) -> tuple[Candidate, Checked]:
        task = InlineTask(candidate.file, candidate.source)
        report = verifier.desk.check_task(task, _CHECK_SEED)
        if report.status == "unjudgeable" and not ended.is_set():
            _check_judges(verifier)  # It may be the machine's fault, which must not decide what is in the folder.
            report = verifier.desk.check_task(task, _CHECK_SEED)
        digest = digest_of(task.source)
        row = Checked(file=task.name, digest=digest, structure=candidate.structure, faults=report.faults)
        with suppress(Unscorable):
            row.stated = None if row.faults or ended.is_set() else index.stated(verifier.desk.describe(task))
        return candidate, row

    try:
        yield from in_order(check, candidates, verifier.jobs)
    finally:
        ended.set()
