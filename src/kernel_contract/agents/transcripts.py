"""transcripts.jsonl. A reply is stored before it is judged, so no kill makes anyone pay for it twice."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from kernel_contract.agents.base import Messages, Reply
from kernel_contract.runs.folder import TRANSCRIPTS, complete_lines, parse
from kernel_contract.runs.journal import Journal, replace_file


class Turn(Reply):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    id: str
    model: str
    task: str
    episode: str
    turn: int
    messages: Messages  # As sent.
    declined: str | None = None  # Why there will be no reply.


class Transcripts:
    def __init__(self, folder: Path, *, forget_declined: bool) -> None:
        self._path = path = folder / TRANSCRIPTS
        if forget_declined and path.exists():
            kept = (line for number, _, line in complete_lines(path) if not self._parse(number, line).declined)
            replace_file(path, kept)
        self._journal = Journal(path)
        self._offsets = {self._parse(number, line).id: offset for number, offset, line in complete_lines(path)}

    def _parse(self, number: int, line: bytes) -> Turn:
        return parse(Turn, line, f"line {number} of {self._path}")

    def get(self, id: str) -> Turn | None:
        if id not in self._offsets:
            return None
        with self._path.open("rb") as file:
            file.seek(self._offsets[id])
            return Turn.model_validate_json(file.readline())

    def add(self, turn: Turn) -> None:
        self._offsets[turn.id] = self._journal.append(turn.model_dump_json(by_alias=True))

    def tokens(self) -> tuple[int, int]:
        """Read and written, over the whole run."""
        turns = (self._parse(number, line) for number, _, line in complete_lines(self._path))
        counts = [(turn.prompt_tokens or 0, turn.completion_tokens or 0) for turn in turns]
        return sum(read for read, _ in counts), sum(written for _, written in counts)

    def close(self) -> None:
        self._journal.close()
