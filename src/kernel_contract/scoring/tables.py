"""Stream the rows of a JSON Lines, JSON, CSV or Parquet file, gzipped or not. A row that cannot be read says why."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from kernel_contract.runs.records import RunError

_HEAD_BYTES = 1 << 20
_MOST_TITLE_ROWS = 30
_MOST_ROW_CHARS = 1 << 26
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Row:
    place: str  # Such as "line 12".
    fields: dict[str, Any]
    fault: str | None = None


def column_name(text: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(text).strip().casefold())


def read_rows(path: Path, known: Collection[str]) -> Iterator[Row]:
    """`known` column names tell a CSV header from a title above it."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PK\3\4":
        raise RunError(f"{path} is a zip archive or a workbook; unpack it, or save it as CSV")
    row = None
    try:
        for row in _parquet(path) if magic == b"PAR1" else _text_rows(path, magic, known):
            yield row
    except (EOFError, zlib.error, OSError, _Damaged) as error:
        if row is None:
            raise RunError(f"{path} cannot be read: {error}") from None
        yield Row(f"after {row.place}", {}, f"the rest of the file cannot be read: {error}")


class _Damaged(Exception):
    pass


def _as_row(place: str, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(place, {}, f"the row is a JSON {type(value).__name__}, not an object")
    return Row(place, {column_name(name): item for name, item in value.items()})


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_HEAD_BYTES, pre_buffer=False) as file:
            values = (value for batch in file.iter_batches(256) for value in batch.to_pylist())
            yield from (_as_row(f"row {number}", value) for number, value in enumerate(values, 1))
    except pyarrow.ArrowException as error:
        raise _Damaged(error) from None


def _text_rows(path: Path, magic: bytes, known: Collection[str]) -> Iterator[Row]:
    def binary() -> Any:
        return gzip.open(path) if magic.startswith(b"\x1f\x8b") else path.open("rb")

    with binary() as file:
        head = file.read1(_HEAD_BYTES)
    encoding: str = json.detect_encoding(head)
    start = head.decode(encoding, "replace").lstrip()[:1]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not start:
        return
    if suffix in (".csv", ".tsv") or (suffix not in (".json", ".jsonl", ".ndjson") and start not in "[{"):
        if encoding == "utf-8" and not head.isascii():
            whole_lines = head.rpartition(b"\n")[0] if len(head) == _HEAD_BYTES else head
            found = charset_normalizer.from_bytes(whole_lines, cp_isolation=["utf_8", "cp1252"], threshold=1)
            encoding = min((match.encoding for match in found), key=lambda name: name != "utf_8", default=encoding)
        yield from _csv(lambda: io.TextIOWrapper(binary(), encoding, "replace"), path, known)
        return
    with io.TextIOWrapper(binary(), encoding, "surrogateescape") as text:
        if start == "[" and not (suffix in (".jsonl", ".ndjson") and _has_object_lines(text)):
            yield from _json_array(text)
        elif suffix in (".jsonl", ".ndjson") or _has_object_lines(text):
            yield from _json_lines(text)
        else:
            yield from _json_object(text, known)


def _has_object_lines(text: IO[str]) -> bool:
    """Whether several of the first lines are objects of their own."""
    lines = [text.readline(_HEAD_BYTES * 4).rstrip() for _ in range(8)]
    text.seek(0)
    return lines[0] != "[" and sum(line.startswith('{"') and line.endswith("}") for line in lines) > 1


def _json_lines(text: IO[str]) -> Iterator[Row]:
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                # Joined files have a byte-order mark in the middle.
                yield _as_row(f"line {number}", json.loads(line.lstrip("\ufeff").encode()))
            except UnicodeError:
                yield Row(f"line {number}", {}, "the row is not valid UTF-8")
            except (ValueError, RecursionError) as error:
                yield Row(f"line {number}", {}, f"the row is not valid JSON: {getattr(error, 'msg', error)}")


def _json_array(text: IO[str]) -> Iterator[Row]:
    decoder, buffer, line = json.JSONDecoder(), text.read(_HEAD_BYTES), 1
    counted, at = 0, buffer.index("[") + 1
    while True:
        at = _BETWEEN_ITEMS.match(buffer, at).end()  # type: ignore[union-attr]
        line, counted = line + buffer.count("\n", counted, at), at
        if buffer.startswith("]", at):
            return
        try:
            value, at = decoder.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            more = text.read(max(_HEAD_BYTES, len(buffer) - at)) if len(buffer) < _MOST_ROW_CHARS else ""
            if not more:
                raise _Damaged(f"the item on line {line} is not valid JSON: {getattr(error, 'msg', error)}") from None
            buffer, at, counted = buffer[at:] + more, 0, 0
        else:
            yield _as_row(f"line {line}", value)


def _json_object(text: IO[str], known: Collection[str]) -> Iterator[Row]:
    """One row, a list of rows under some key, or rows by id. Only this form is read whole."""
    try:
        whole = json.load(text)
    except (ValueError, RecursionError) as error:
        raise _Damaged(f"it is not valid JSON: {error}") from None
    if not isinstance(whole, dict):
        raise _Damaged("it holds no rows")
    lists = [
        value
        for name, value in whole.items()
        if column_name(name) not in known and isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) == 1:
        yield from (_as_row(f"item {number}", value) for number, value in enumerate(lists[0], 1))
    elif all(isinstance(value, dict) for value in whole.values()):
        yield from (_as_row(f"item {name}", {"id": name} | value) for name, value in whole.items())
    else:
        yield _as_row("line 1", whole)


def _records(text: IO[str], delimiter: str) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each record with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_ROW_CHARS))
    reader = csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except csv.Error as error:
            yield line, error
        except StopIteration:
            return


def _csv(open_text: Callable[[], IO[str]], path: Path, known: Collection[str]) -> Iterator[Row]:
    guesses = []
    for delimiter in ",;\t|":
        with open_text() as text:
            for line, cells in islice(_records(text, delimiter), _MOST_TITLE_ROWS):
                if isinstance(cells, list):
                    names = list(map(column_name, cells))
                    guesses.append((len({*names} & {*known}), -line, delimiter, names))
    matches, line_of_header, delimiter, header = max(guesses, key=lambda guess: guess[:2], default=(0, 0, ",", []))
    if not matches:
        raise RunError(f"{path} has no header with a known column, such as id, task or completion; see --column")
    if twice := sorted({name for name in header if name in known and header.count(name) > 1}):
        raise RunError(f"{path} has the column {twice[0]} twice")
    with open_text() as text:
        for line, cells in _records(text, delimiter):
            if line <= -line_of_header:
                continue
            if isinstance(cells, csv.Error):
                yield Row(f"line {line}", {}, f"the row is not valid CSV: {cells}")
            elif any(cell.strip() for cell in cells[len(header) :]):
                yield Row(f"line {line}", {}, f"the row has {len(cells)} cells, and the header has {len(header)}")
            elif any(map(str.strip, cells)) and [column_name(cell[:100]) for cell in cells] != header:
                yield Row(f"line {line}", dict(zip(header, cells, strict=False)))
