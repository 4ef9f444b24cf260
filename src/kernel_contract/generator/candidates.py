"""The seeded stream of distinct tasks, before any is checked. It needs no PyTorch, and it ends."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from kernel_contract.core.candidate import digest_of
from kernel_contract.generator.chance import Chance, Paths
from kernel_contract.generator.draft import Draft, Parts
from kernel_contract.generator.families import FAMILIES
from kernel_contract.generator.writing import source_of
from kernel_contract.tasks.catalog import built_in, read_task
from kernel_contract.tasks.structure import split_of, structure

MOST_OF_A_STRUCTURE = 3
_KEPT_WORDS = r"(?<=[.])\w+|(?<!\w)(?:return|def|class|True|False|None)\b"
_WORDS = re.compile(rf"self\.(\w+)|({_KEPT_WORDS})|([A-Za-z_]\w*)|\d[\d.]*(?:e-?\d+)?")


@dataclass(frozen=True)
class Selection:
    """Empty means all."""

    families: Collection[str] = ()
    levels: Collection[int] = ()
    splits: Collection[str] = ()
    excluded: Collection[str] = ()  # Structures.


@dataclass(frozen=True)
class Candidate:
    file: str
    source: str
    structure: str
    passed_over: tuple[str, ...]  # For each draft since the last candidate, why it was dropped.


def outline(model: str) -> str:
    """Equal for two generated models that differ only in names and numbers."""
    names: dict[str, int] = {}

    def plain(word: re.Match[str]) -> str:
        name = word[1] or word[3]
        return f"n{names.setdefault(name, len(names))}" if name else word[2] or "0"

    return digest_of(" ".join(_WORDS.sub(plain, model.replace("bfloat16", "float16")).split()))


def _drafts(family: str, seed: int) -> Iterator[Parts]:
    """Each round takes every path once, with other dtypes, parameters and sizes than the last."""
    chance = Chance(f"{seed} {family}")
    for _ in range(MOST_OF_A_STRUCTURE):
        paths, more = Paths(chance), True
        while more:
            FAMILIES[family](draft := Draft(family, paths, chance))
            more = paths.end()
            yield draft.parts


class Candidates:
    def __init__(self, seed: int, selection: Selection) -> None:
        self._seed, self._selection = seed, selection
        self._built_in = {structure(ast.parse(read_task(path)[1])) for path in built_in().values()}
        self._outlines, self._structures = set[str](), Counter[str]()
        self._passed_over: list[str] = []

    def __iter__(self) -> Iterator[Candidate]:
        """The families take turns."""
        chosen = [name for name in FAMILIES if name in (self._selection.families or FAMILIES)]
        for turn in zip_longest(*map(self._of_family, chosen)):
            yield from filter(None, turn)

    def _of_family(self, family: str) -> Iterator[Candidate]:
        selection = self._selection
        for parts in _drafts(family, self._seed):
            if parts.pointless or (selection.levels and parts.level not in selection.levels):
                continue
            source = source_of(parts, "train")
            model = source[source.index("class Model") : source.index("def get_inputs")]
            split = split_of(key := structure(ast.parse(model)))
            if selection.splits and split not in selection.splits:
                continue
            if cause := self._cause(key, shape := outline(model)):
                self._passed_over.append(cause)
                continue
            self._outlines.add(shape)
            self._structures[key] += 1
            source = source if split == "train" else source_of(parts, split)
            passed_over, self._passed_over = tuple(self._passed_over), []
            yield Candidate(f"{family}_{shape[:10]}.py", source, key, passed_over)

    def _cause(self, key: str, shape: str) -> str | None:
        causes = {
            "built_in": key in self._built_in,
            "excluded": key in self._selection.excluded,
            "duplicate": shape in self._outlines,
            "crowded": self._structures[key] >= MOST_OF_A_STRUCTURE,
        }
        return next((cause for cause, holds in causes.items() if holds), None)
