"""From a row to its samples: our own layout, Dr. Kernel's two, KernelBook's, or columns that the user names."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from kernel_contract.runs.records import RunError
from kernel_contract.scoring.sample import Sample
from kernel_contract.scoring.tables import Row, column_name

Turns = Literal["last", "best", "all"]
# For each field, the columns that may hold it. The first that a row has is used.
_COLUMNS = {
    "id": ("id", "uuid", "extra_info.uuid"),
    "model": ("model",),
    "task": ("task",),
    "reference": ("reference", "original_python_code", "python_code", "reward_model.ground_truth"),
    "completion": ("completion", "triton_code", "messages", "responses"),
    "episode": ("episode",),
    "turn": ("turn",),
    "entry_point": ("entry_point", "extra_info.entry_point"),
}
_OF_A_SOLUTION = {"id": "name", "model": "author", "task": "definition"}
_ABSENT = object()


class _Bad(Exception):
    pass


def _text(value: Any, field: str) -> str:
    if value is None or value is _ABSENT or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float) and field in ("id", "model", "task", "episode", "turn"):
        return str(value).removesuffix(".0")  # A table with a gap turns integers into floats.
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str):
        raise _Bad(f"its {field} is of type {type(value).__name__}, not text")
    return value.encode(errors="replace").decode().replace("\r\n", "\n")


def _decoded(value: Any) -> Any:
    """A CSV cell holds a nested value as JSON."""
    if isinstance(value, str) and value.startswith(("[{", '["', "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _content(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_text(part.get("text"), "message") for part in content if isinstance(part, dict))
    return _text(content, "message")


class Layout:
    def __init__(self, mapped: dict[str, str], turns: Turns, model: str) -> None:
        if unknown := sorted(mapped.keys() - _COLUMNS.keys()):
            raise RunError(f"{unknown[0]} is no field of a sample; the fields are {', '.join(_COLUMNS)}")
        self._columns = _COLUMNS | {field: (column_name(column),) for field, column in mapped.items()}
        self._mapped, self._turns, self._model = mapped, turns, model
        self.known = {name.partition(".")[0] for names in self._columns.values() for name in names}
        self.known |= {"spec", "sources"}

    def _get(self, row: Row, field: str) -> Any:
        if {"spec", "sources"} <= row.fields.keys() and field not in self._mapped:  # The row is a solution.
            if field == "completion":
                return {name: _decoded(row.fields[name]) for name in ("spec", "sources")}
            if _OF_A_SOLUTION.get(field) in row.fields:
                return row.fields[_OF_A_SOLUTION[field]]
        for column in self._columns[field]:
            if column in row.fields:
                return row.fields[column]
            outer, *inner = column.split(".")
            value = row.fields.get(outer, _ABSENT)
            for part in inner:
                value = _decoded(value)
                named = {column_name(name): item for name, item in value.items()} if isinstance(value, dict) else {}
                value = named.get(part, _ABSENT)
            if value is not _ABSENT:
                return value
        return _ABSENT

    def lacks(self, row: Row) -> str | None:
        """A field that no column of this row gives, and that a sample needs or the user has mapped."""
        absent = [field for field in _COLUMNS if self._get(row, field) is _ABSENT]
        if {"task", "reference"} <= {*absent}:
            return "task"
        return next((field for field in absent if field == "completion" or field in self._mapped), None)

    def samples(self, row: Row, origin: str, default_id: str) -> list[Sample]:
        if "schema" in row.fields and row.fields.get("declined"):  # A transcript's turn that got no reply.
            return []
        sample = Sample(origin, default_id, self._model)
        try:
            if row.fault:
                raise _Bad(row.fault)
            for field in ("id", "model", "task", "reference", "entry_point", "episode"):
                text = _text(self._get(row, field), field)
                if text.strip():
                    changes: dict[str, Any] = {field: text if field == "reference" else text.strip()}
                    sample = replace(sample, **changes)
            if turn := _text(self._get(row, "turn"), "turn").strip():
                if not (turn.isdecimal() and len(turn) < 10):
                    raise _Bad("its turn is not a whole number")
                sample = replace(sample, turn=int(turn))
            if not (sample.task or sample.reference):
                raise _Bad("the row has neither a task nor a reference")
            if not sample.entry_point.isidentifier():
                raise _Bad("its entry_point is not the name of a class")
            found = self._completions(sample, row)
            in_turns = turn and sample.id != default_id  # Then rows that share an id are one episode.
            return [replace(each, episode=each.episode or each.id) if in_turns else each for each in found]
        except _Bad as cause:
            return [replace(sample, kind="bad_row", fault=str(cause))]

    def _completions(self, sample: Sample, row: Row) -> Iterator[Sample]:
        if (given := self._get(row, "completion")) is _ABSENT:
            raise _Bad("the row has no completion")
        if isinstance(given, dict) and "sources" in given:
            yield replace(sample, completion=json.dumps(given))
        elif not isinstance(items := _decoded(given), list):
            yield replace(sample, completion=_text(given, "completion"))
        elif items and not any(isinstance(item, dict) for item in items):
            for number, item in enumerate(items):
                yield replace(sample, id=f"{sample.id}/{number}", completion=_text(item, "completion"))
        else:
            replies = [_content(item) for item in items if isinstance(item, dict) and item.get("role") == "assistant"]
            yield from self._of_conversation(sample, replies or [""], row.fields.get("best_round"))

    def _of_conversation(self, sample: Sample, replies: list[str], best: Any) -> Iterator[Sample]:
        if self._turns == "all":
            for turn, reply in enumerate(replies, 1):
                yield replace(sample, id=f"{sample.id}/turn{turn}", episode=sample.id, turn=turn, completion=reply)
            return
        turn = len(replies)
        if self._turns == "best":
            if (named := str(best).strip().removesuffix(".0")) not in map(str, range(1, turn + 1)):
                raise _Bad(f"its best_round is {named[:20]}, and its replies are numbered 1 to {turn}")
            turn = int(named)
        yield replace(sample, turn=turn, completion=replies[turn - 1])
