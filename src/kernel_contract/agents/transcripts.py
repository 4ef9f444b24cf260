"""transcripts.jsonl. A reply is stored before it is judged, so no kill makes anyone pay for it twice."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from kernel_contract.agents.base import Messages, Reply
from kernel_contract.runs.folder import TRANSCRIPTS, read_records, record_at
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
            replace_file(path, (line for _, line, turn in read_records(Turn, path) if not turn.declined))
        self._journal = Journal(path)
        self._offsets = {turn.id: offset for offset, _, turn in read_records(Turn, path)}

    def get(self, id: str) -> Turn | None:
        return record_at(Turn, self._path, self._offsets[id]) if id in self._offsets else None

    def add(self, turn: Turn) -> None:
        self._offsets[turn.id] = self._journal.append(turn.model_dump_json(by_alias=True))

    def tokens(self) -> tuple[int, int]:
        """Read and written, over the whole run."""
        turns = (turn for _, _, turn in read_records(Turn, self._path))
        counts = [(turn.prompt_tokens or 0, turn.completion_tokens or 0) for turn in turns]
        return sum(read for read, _ in counts), sum(written for _, written in counts)

    def close(self) -> None:
        self._journal.close()
