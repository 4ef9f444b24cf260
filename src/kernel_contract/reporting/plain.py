"""Markdown and CSV, in which text from a sample stays text."""

import csv
import re
from collections.abc import Iterable
from typing import IO

from kernel_contract.core.errors import printable
from kernel_contract.core.verdict import GATE_TITLES
from kernel_contract.reporting import board_tables, tables
from kernel_contract.reporting.leaderboard import Board
from kernel_contract.runs.records import Entry

_COLUMNS = ("id", "model", "task", "family", "turn", "outcome", "reward", "loose_pass", "speedup", "reason", "origin")
_LAST_COLUMNS = ("own_share", "speedup_over_eager", "speed_of_light")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def _markdown(text: str) -> str:
    """The colon and the dot are escaped only where they would make a link."""
    text = " ".join(printable(text).split())
    markup = r"[\\`*_\[\]|<>&!~$@#]|:(?=//)|(?<=www)\."
    return re.sub(markup, lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), text)


def _markdown_table(table: tables.Table) -> str:
    cells = [[_markdown(cell) if isinstance(cell, str) else tables.text(cell) for cell in row] for row in table.rows]
    lines = [f"| {' | '.join(row)} |" for row in (table.header, ["---"] * len(table.header), *cells)]
    return "\n".join([f"## {table.title}\n", *lines])


def leaderboard_markdown(board: Board) -> str:
    parts = ["# Leaderboard", _markdown(board_tables.facts(board)), *map(_markdown_table, board_tables.tables(board))]
    command = [f"Made by:\n\n    {' '.join(printable(board.command).splitlines())}"] * bool(board.command)
    return "\n\n".join([*parts, *board_tables.LEGEND, *command]) + "\n"


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # A spreadsheet would run it.


def write_csv(entries: Iterable[Entry], file: IO[str]) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*_COLUMNS, *GATE_TITLES, *_LAST_COLUMNS])
    for entry in entries:
        statuses = [entry.gates[name].status if name in entry.gates else "" for name in GATE_TITLES]
        first, last = ([_csv_cell(getattr(entry, name)) for name in names] for names in (_COLUMNS, _LAST_COLUMNS))
        writer.writerow([*first, *statuses, *last])
