"""A first pass over the samples, before anything is judged: what is owed, and what a resumed run already has."""

from collections import Counter
from dataclasses import dataclass, field

from kernel_contract.core.contract import Split
from kernel_contract.runs.records import Key, Planned, RunError
from kernel_contract.runs.writer import Writer
from kernel_contract.scoring.inputs import Inputs


@dataclass
class Survey:
    contents: dict[Key, int]  # A hash of each sample.
    plan: list[Planned]


@dataclass
class Done:
    keys: set[Key] = field(default_factory=set)
    outcomes: Counter[str] = field(default_factory=Counter)
    offsets: dict[str, int] = field(default_factory=dict)  # Of an entry for each code digest.


def survey(inputs: Inputs) -> Survey:
    contents, attempts = {}, Counter[tuple[str, str]]()
    episodes: set[tuple[str, str, str | None]] = set()
    tasks: dict[str, tuple[str, Split]] = {}
    for sample, found in inputs:
        contents[sample.model, sample.id] = hash((sample.kind, found and found.digest, sample.completion))
        if found and (episode := (sample.model, found.digest, sample.episode)) not in episodes:
            episodes.update([episode] if sample.episode else [])
            attempts[sample.model, found.digest] += 1
            tasks.setdefault(found.digest, (found.name, inputs.problems.classify(found)[0]))
    plan = [
        Planned(model=model, task=tasks[digest][0], task_digest=digest, split=tasks[digest][1], attempts=number)
        for (model, digest), number in attempts.items()
    ]
    return Survey(contents, plan)


def compare(writer: Writer, given: Survey, *, retry_unscored: bool) -> tuple[Done, set[int]]:
    """What is stored, and the offsets of entries to be done again. Samples may be added, but not changed."""
    done, stale = Done(), set()
    for offset, entry in writer.run.located():
        same = given.contents.get(entry.key) == hash((entry.kind, entry.task_digest, entry.completion))
        provisional = entry.outcome == "unscored" or entry.kind == "missing"
        if not same and not provisional:
            how = "has another task or completion now" if entry.key in given.contents else "is not among them"
            raise RunError(
                f"{writer.path} was started on other samples: {entry.id} ({entry.origin}) {how}. "
                "Use the same ones, or a new folder"
            )
        if not same or (retry_unscored and entry.outcome == "unscored"):
            stale.add(offset)
            continue
        done.keys.add(entry.key)
        done.outcomes[entry.outcome] += 1
        if entry.code_digest:
            done.offsets.setdefault(entry.code_digest, offset)
    return done, stale
