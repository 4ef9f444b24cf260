"""A leaderboard's folder: the first page, and beside it one for each level, family and split, the plots and samples."""

import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from kernel_contract.reporting import board_tables, plain
from kernel_contract.reporting.contest import Contest
from kernel_contract.reporting.entrant import Entrant
from kernel_contract.reporting.leaderboard import Board, board_of
from kernel_contract.reporting.pages import template
from kernel_contract.reporting.plots import plots
from kernel_contract.reporting.sample_pages import Links, write_samples
from kernel_contract.reporting.task_facts import FACETS, TaskFacts
from kernel_contract.runs.journal import replace_file
from kernel_contract.runs.records import RunError

FIRST, PAGES, _OURS = "leaderboard.html", "leaderboard_pages", ".kcontract"
_MOST_OF_A_FACET, _MOST_CELLS, _MOST_ROWS, _MOST_CURVES = 24, 5000, 500, 20


class _View(NamedTuple):
    name: str
    facet: str = ""
    value: object = None

    def page(self, number: int = 1) -> str:
        """From inside PAGES."""
        return f"{self.name}-{number}.html" if self.facet or number > 1 else f"../{FIRST}"


class _Cell(NamedTuple):
    passed: int
    accepted: int  # By allclose alone.
    owed: int
    link: str | None


def can_plot() -> bool:
    return bool(find_spec("matplotlib"))


def write_site(contest: Contest, board: Board, out: Path, *, samples: bool) -> None:
    """An earlier one is replaced only once this one is whole."""
    pages, partial = out / PAGES, out / f".{PAGES}.partial"
    if pages.exists() and not (pages / _OURS).exists():
        raise RunError(f"{pages} was not written by this command; move it, or use another --out")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        (partial / _OURS).touch()
        site = _Site(contest, board, partial, write_samples(contest, partial) if samples else {}, list(_views(contest)))
        first = site.write()
        shutil.rmtree(pages, ignore_errors=True)
        partial.rename(pages)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    replace_file(out / FIRST, [first.encode()])
    replace_file(out / "leaderboard.md", [plain.leaderboard_markdown(board).encode()])
    replace_file(out / "leaderboard.json", [board.model_dump_json(by_alias=True, indent=2).encode()])


def _views(contest: Contest) -> Iterator[_View]:
    yield _View("all")
    for facet in FACETS:
        if len(counts := Counter(getattr(task, facet) for task in contest.tasks.values())) > 1:
            values = sorted(value for value, _ in counts.most_common(_MOST_OF_A_FACET) if value is not None)
            yield from (_View(f"{facet}{number}", facet, value) for number, value in enumerate(values, 1))


@dataclass
class _Site:
    contest: Contest
    board: Board
    folder: Path
    links: Links
    views: list[_View]

    def write(self) -> str:
        """Gives the first page, which belongs above the others."""
        first = ""
        for view in self.views:
            for number, page in enumerate(self._pages(view), 1):
                if first:
                    (self.folder / view.page(number)).write_bytes(page.encode())
                first = first or page
        return first

    def _pages(self, view: _View) -> Iterator[str]:
        contest, board = self.contest, self.board
        if view.facet:
            contest = contest.select({view.facet: [view.value]})
            board = board_of(contest, board.ks, list(map(float, board.ps)), board.command)
        named, tasks = self._named(), list(contest.tasks.items())
        drawn = list(plots(contest, self._best(named))) if can_plot() else None
        for plot in drawn or ():
            (self.folder / f"{view.name}-{plot.name}.svg").write_bytes(plot.svg)
        rows = max(1, min(_MOST_ROWS, _MOST_CELLS // len(named)))
        common: dict[str, Any] = {"view": view, "views": self.views, "board": board, "models": list(named)}
        common |= {"tables": board_tables.tables(board, folded=True), "plots": drawn, "most_models": _MOST_CURVES}
        common |= {"facts": board_tables.facts(board), "legend": board_tables.LEGEND, "pages": -(-len(tasks) // rows)}
        for number, start in enumerate(range(0, len(tasks), rows), 1):
            part = tasks[start : start + rows]
            yield template("leaderboard.html").render(
                **common,
                number=number,
                at=f"{PAGES}/" * (view.page(number) == f"../{FIRST}"),
                matrix=[(task, [self._cell(digest, task, each) for each in named.values()]) for digest, task in part],
                choices={facet: sorted({getattr(task, facet) for _, task in part} - {None}) for facet in FACETS},
            )

    def _named(self) -> dict[str, Entrant]:
        """In the first page's order on all, so that a model keeps its colour and its column."""
        labelled = {entrant.label: entrant for entrant in self.contest.entrants}
        unequal = len({entrant.budget for entrant in labelled.values()}) > 1
        return {f"{each.model}{f', {each.budget}' * unequal}": labelled[each.model] for each in self.board.standings}

    def _best(self, named: dict[str, Entrant]) -> dict[str, Entrant]:
        rates = {s.model: (s.main and s.main.contract[1]) for s in self.board.standings}
        best = sorted(named, key=lambda name: -getattr(rates[named[name].label], "value", 0))[:_MOST_CURVES]
        return {name: entrant for name, entrant in named.items() if name in best}

    def _cell(self, digest: str, task: TaskFacts, entrant: Entrant) -> _Cell | None:
        if not (results := [attempt.counted for attempt in entrant.on([digest])]):
            return None
        passed, accepted = sum(each.passed for each in results), sum(each.loose > each.passed for each in results)
        return _Cell(passed, accepted, entrant.owes(gold=task.split == "gold"), self.links.get((digest, entrant)))
