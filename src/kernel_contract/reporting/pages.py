"""Offline HTML. Templates escape everything, and the pages allow no script or request but their own."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path

import jinja2

from kernel_contract.core.candidate import code_in
from kernel_contract.core.errors import printable, shorten
from kernel_contract.core.verdict import titled
from kernel_contract.reporting import tables
from kernel_contract.reporting.audit import Audit
from kernel_contract.runs.records import Entry

_TEMPLATES = Path(__file__).with_name("templates")
_MOST_CODE, _MOST_PROSE = 100_000, 2000  # Characters of one sample in a report.
_USUAL_SAMPLES, _USUAL_BYTES = 5000, 20_000_000


def _excerpt(reply: str) -> str:
    text, answer = (code := code_in(reply)) or reply, reply.rpartition("</think>")[2]
    most = _MOST_CODE if code or ("class " in answer and "<think>" not in answer) else _MOST_PROSE
    return printable(text) if len(text) <= most else shorten(text, most)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    script = (_TEMPLATES / "filter.js").read_text()
    digest = _base64(hashlib.sha256(script.encode()).digest())
    environment.globals |= {"script": script, "script_digest": digest}
    environment.filters |= {"cell": tables.text, "code": code_in, "excerpt": _excerpt, "titled": titled}
    environment.filters |= {
        "printable": printable,
        "shorten": shorten,
        "base64": _base64,
    }
    return environment


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


def _within_bytes(samples: Iterable[str], left: int) -> Iterator[str]:
    for sample in samples:
        if (left := left - len(sample.encode())) < 0:
            return
        yield sample


def report_page(name: str, audit: Audit, entries: Iterable[Entry], limit: int | None) -> Iterator[str]:
    """`limit` samples are listed, or with 0 all. By default it is as many as a browser opens quickly."""
    listed = min(_USUAL_SAMPLES if limit is None else limit or audit.samples, audit.samples)
    samples: Iterable[str] = map(template("sample.html").module.listed, islice(entries, listed))  # type: ignore[attr-defined]
    if limit is None:
        listed = len(samples := list(_within_bytes(samples, _USUAL_BYTES)))
    facts, drawn = tables.audit_facts(audit), tables.audit_tables(audit)
    return template("report.html").generate(
        name=name, audit=audit, facts=facts, tables=drawn, samples=samples, listed=listed
    )
