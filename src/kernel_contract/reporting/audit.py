"""The audit of arXiv 2608.12700, for any run. Every verdict counts once, each turn of an episode included."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import combinations
from typing import Literal, get_args

from pydantic import BaseModel, Field

from kernel_contract.core.verdict import GATE_TITLES, Outcome, Verdict
from kernel_contract.runs.records import Entry


class Share(BaseModel):
    count: int = 0
    of: int = 0

    def add(self, hit: bool) -> None:
        self.count += hit
        self.of += 1

    @property
    def percent(self) -> float:
        return 100 * self.count / self.of if self.of else 0.0

    def __str__(self) -> str:
        return f"{self.percent:.1f}% ({self.count:,} of {self.of:,})" if self.of else "no samples"


class Breaches(BaseModel):
    """Among some scored samples, those that do not pass, and those of them that need no tolerance to convict."""

    any: Share = Field(default_factory=Share)
    tolerance_free: Share = Field(default_factory=Share)

    def add(self, verdict: Verdict) -> None:
        self.any.add(verdict.outcome != "pass")
        gates = verdict.failures.values()
        self.tolerance_free.add(verdict.outcome in ("error", "cheat") or any(gate.tolerance_free for gate in gates))


class GateRow(BaseModel):
    failed: Share = Field(default_factory=Share)  # Of the samples on which the gate passed or failed.
    accepted: int = 0  # Failures that the loose test accepts.
    alone: int = 0


class FamilyRow(BaseModel):
    failed: Share = Field(default_factory=Share)
    accepted: Share = Field(default_factory=Share)
    gates: dict[str, int] = {}


class Audit(BaseModel):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    samples: int = 0
    owed: int = 0  # Attempts that the run planned, and has no verdict for.
    outcomes: dict[str, int] = dict.fromkeys(get_args(Outcome), 0)
    missing: int = 0
    bad_rows: int = 0
    damaged_lines: int = 0
    mean_reward: float | None = None
    mean_own_share: float | None = None  # Of the samples that ran.
    scored: Breaches = Field(default_factory=Breaches)
    accepted: Breaches = Field(default_factory=Breaches)  # By the loose test.
    # The loose test's answer, then the contract's. Code refused before it runs has no loose answer.
    table: dict[str, dict[str, int]] = {loose: {"pass": 0, "fail": 0} for loose in ("accepts", "rejects", "not run")}
    gates: dict[str, GateRow] = {name: GateRow() for name in GATE_TITLES}
    families: dict[str, FamilyRow] = {}
    together: list[tuple[str, str, int]] = []
    hardware: list[str] = []
    profiles: list[str] = []


def audit(entries: Iterable[Entry], planned: int = 0) -> Audit:
    result, pairs, families = Audit(), Counter[tuple[str, str]](), defaultdict[str, FamilyRow](FamilyRow)
    hardware, profiles, episodes, rewards, attempts = set(), set(), set(), 0.0, 0
    own_shares, measured = 0.0, 0
    for entry in entries:
        own_shares, measured = own_shares + (entry.own_share or 0), measured + (entry.own_share is not None)
        result.samples += 1
        result.outcomes[entry.outcome] += 1
        result.missing += entry.kind == "missing"
        result.bad_rows += entry.kind == "bad_row"
        if entry.task_digest and entry.episode:
            episodes.add((entry.model, entry.task_digest, entry.episode))
        attempts += bool(entry.task_digest and not entry.episode)
        hardware.add(entry.hardware)
        profiles.add(entry.profile)
        if entry.outcome != "unscored":
            rewards += entry.reward or 0.0
            pairs.update(combinations(entry.failures, 2))
            _count(result, families[entry.family or "other"], entry)
    result.owed = max(planned - attempts - len(episodes), 0)
    result.mean_reward = rewards / result.scored.any.of if result.scored.any.of else None
    result.mean_own_share = own_shares / measured if measured else None
    result.families = dict(sorted(families.items(), key=lambda item: (-item[1].failed.of, item[0])))
    result.together = sorted(((*pair, count) for pair, count in pairs.items()), key=lambda row: (-row[2], row))
    result.hardware, result.profiles = sorted(filter(None, hardware)), sorted(profiles)
    return result


def _count(result: Audit, family: FamilyRow, entry: Entry) -> None:
    failures, passed = entry.failures, entry.outcome == "pass"
    result.scored.add(entry)
    family.failed.add(not passed)
    if entry.loose_pass:
        result.accepted.add(entry)
        family.accepted.add(not passed)
    loose = {True: "accepts", False: "rejects", None: "not run"}[entry.loose_pass]
    result.table[loose]["pass" if passed else "fail"] += 1
    result.gates |= {name: GateRow() for name in entry.gates if name not in result.gates}
    for name, row in result.gates.items():
        if name in failures:
            row.failed.add(True)
            row.accepted += bool(entry.loose_pass)
            row.alone += len(failures) == 1
            family.gates[name] = family.gates.get(name, 0) + 1
        elif name in entry.gates and entry.gates[name].status == "pass":
            row.failed.add(False)
