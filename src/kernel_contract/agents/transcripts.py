"""transcripts.jsonl. A reply is stored before it is judged, so no kill makes anyone pay for it twice."""

from kernel_contract.runs.folder import TRANSCRIPTS, record_at
from kernel_contract.runs.journal import Journal
from kernel_contract.runs.turns import Turn
from kernel_contract.runs.writer import Writer


class Transcripts:
    def __init__(self, writer: Writer, *, forget_declined: bool) -> None:
        self._run, self._path = writer.run, writer.path / TRANSCRIPTS
        self._offsets = writer.resume(Turn, TRANSCRIPTS, lambda turn: forget_declined and turn.declined)
        self._journal = Journal(self._path)

    def get(self, id: str) -> Turn | None:
        return record_at(Turn, self._path, self._offsets[id]) if id in self._offsets else None

    def add(self, turn: Turn) -> None:
        self._offsets[turn.id] = self._journal.append(turn.model_dump_json(by_alias=True))

    def tokens(self) -> tuple[int, int]:
        """Read and written, over the whole run."""
        turns = (turn for _, turn in self._run.records(Turn, TRANSCRIPTS))
        counts = [(turn.prompt_tokens or 0, turn.completion_tokens or 0) for turn in turns]
        return sum(read for read, _ in counts), sum(written for _, written in counts)

    def close(self) -> None:
        self._journal.close()
