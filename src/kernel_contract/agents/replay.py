"""Replies from a file, in any layout that `score` reads. A run's own transcripts are one."""

from collections import defaultdict
from pathlib import Path

from kernel_contract.agents.base import Declined, Misconfigured, Reply, Request, Tools, split_reasoning
from kernel_contract.scoring.inputs import Inputs


class ReplayAgent:
    """A task's rows are dealt to its samples in order, a turn at a time, unless they say which turn they are."""

    concurrency = 1

    def __init__(self, path: Path, samples: int) -> None:
        self._path = path
        self._replies: dict[tuple[str, int, int], str] = {}
        rows = defaultdict(list)
        for sample, found in Inputs([path], turns="all"):
            if sample.kind == "bad_row" or not found:
                raise Misconfigured(f"{sample.origin}: {sample.fault}")
            rows[found.digest].append(sample)
        for digest, given in rows.items():
            numbered = any(row.turn > 1 or row.episode for row in given)
            begun = {row.episode for row in given if row.turn == 1}
            episodes, in_turn = dict[str, int](), defaultdict[int, int](int)
            for place, row in enumerate(given):
                turn, number = (row.turn, in_turn[row.turn]) if numbered else (place // samples + 1, place % samples)
                in_turn[turn] += 1
                if row.episode and row.episode in begun:
                    number = episodes.setdefault(row.episode, len(episodes))
                self._replies[digest, number, turn] = row.completion

    def reply(self, request: Request, *, tools: Tools | None = None) -> Reply:
        if (text := self._replies.get((request.task_digest, request.sample, request.turn))) is None:
            raise Declined(f"{self._path.name} has no reply for this task, sample and turn")
        reasoning, answer = split_reasoning(text)
        return Reply(completion=answer, reasoning=reasoning)

    def close(self) -> None:
        pass
