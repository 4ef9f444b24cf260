"""Self-contained HTML. Templates escape everything, and the pages allow no script or request but their own."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import jinja2

from kernel_contract.core.candidate import extract
from kernel_contract.core.errors import Refused, printable, shorten
from kernel_contract.core.verdict import GATE_TITLES
from kernel_contract.reporting import tables
from kernel_contract.reporting.audit import Audit
from kernel_contract.reporting.leaderboard import Board
from kernel_contract.runs.records import Entry

_TEMPLATES = Path(__file__).with_name("templates")
_MOST_CHARS = 100_000


def _code(entry: Entry) -> str:
    code = entry.completion
    if "```" in code or "</think>" in code or code.startswith("{"):
        with suppress(Refused):
            code = extract(code).text
    return printable(code) if len(code) <= _MOST_CHARS else shorten(code, _MOST_CHARS)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = (_TEMPLATES / "filter.js").read_text()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"script": script, "script_digest": digest, "gate_titles": GATE_TITLES}
    environment.filters |= {"cell": tables.text, "code": _code}
    return environment


def report_page(name: str, audit: Audit, entries: Iterable[Entry], listed: int) -> Iterator[str]:
    return (
        _environment()
        .get_template("report.html")
        .generate(
            name=name,
            audit=audit,
            facts=tables.audit_facts(audit),
            tables=tables.audit_tables(audit),
            entries=entries,
            listed=listed,
        )
    )


def leaderboard_page(board: Board) -> str:
    template = _environment().get_template("leaderboard.html")
    return template.render(facts=tables.board_facts(board), table=tables.board_table(board))
