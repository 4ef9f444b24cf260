"""The terminal, and tables in it. Text from a candidate is never read as markup."""

import io
import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernel_contract.core.errors import shorten
from kernel_contract.reporting import tables


def new_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A sample's text may be beyond the terminal's encoding.
    return Console(markup=False, highlight=False, emoji=False)


def show_table(table: tables.Table, console: Console) -> None:
    if table.rows:
        drawn = Table(*table.header, box=None, pad_edge=False)
        for column in drawn.columns:
            column.overflow = "fold"
        for row in table.rows:
            drawn.add_row(*(Text(shorten(tables.text(cell), 100)) for cell in row))
        console.print(f"\n{table.title}", style="bold underline")
        console.print(drawn)
