"""One task worked on with tools: a budget of checks, and then one submission on inputs that no check has seen."""

import threading
from typing import Literal

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.verdict import Verdict
from kernel_contract.env.episode import Episode, Rules
from kernel_contract.env.feedback import feedback
from kernel_contract.tasks.catalog import TaskLike
from kernel_contract.verifier.public import Verifier

Call = Literal["check", "submission"]


class Misuse(Exception):
    """A tool was called wrongly. The message is for the policy."""


class Book:
    """Where an attempt's verdicts are kept. This one keeps none."""

    def recall(self, call: Call, number: int) -> Verdict | None:
        return None

    def keep(self, call: Call, number: int, code: str, verdict: Verdict) -> None:
        pass


class Attempt:
    def __init__(self, verifier: Verifier, task: TaskLike, seed: int, budget: int, book: Book | None = None) -> None:
        """`seed` is the submission's."""
        for_checks = int(digest_of(f"checks {seed}"), 16) >> 11
        self.checks = Episode(verifier, task, for_checks, Rules(budget, stop_on_pass=False))
        self._final = Episode(verifier, task, seed, Rules())
        self._book, self._lock, self._submissions = book or Book(), threading.Lock(), 0
        self.submission: Verdict | None = None

    @property
    def calls_left(self) -> int:
        return self.checks.rules.max_turns - len(self.checks.verdicts)

    @property
    def over(self) -> bool:
        return self._final.over

    @property
    def instructions(self) -> str:
        return (
            "Use the tools, and pass that code as `code`. `check_kernel` judges it, and `profile_kernel` also shows "
            f"where its time goes. You have {self.calls_left} such calls. Then call `submit_kernel` once: it judges "
            "the code on other inputs, and only that counts."
        )

    def check(self, code: str, *, profiled: bool) -> str:
        """One that is unscored costs no call."""
        with self._lock:
            self._refuse_if_over(code)
            if not self.calls_left:
                raise Misuse("no checks are left for this task; call submit_kernel")
            number, self.submission = len(self.checks.verdicts) + 1, None  # It goes on after one that is unscored.
            if (verdict := self._book.recall("check", number)) is None:
                verdict = self.checks.judge(code)
                if verdict.reward is not None:
                    self._book.keep("check", number, code, verdict)
            self.checks.take(code, verdict)
            return f"{_told(verdict, profiled=profiled)}\nChecks left: {self.calls_left}."

    def submit(self, code: str) -> str:
        """One that is unscored may be made again."""
        with self._lock:
            self._refuse_if_over(code)
            self._submissions += 1
            if (verdict := self._book.recall("submission", self._submissions)) is None:
                verdict = self._final.judge(code, insist=True)
                self._book.keep("submission", self._submissions, code, verdict)
            self.submission = self._final.take(code, verdict).verdict
            return f"{_told(verdict, profiled=False)}\n{'Submitted' if self.over else 'Not submitted'}."

    def finish(self) -> Verdict:
        """If nothing was submitted, the best kernel that was checked is."""
        if self.submission is None:
            self.submit(self.checks.best_reply or "")
        assert self.submission
        return self.submission

    def _refuse_if_over(self, code: object) -> None:
        if self.over:
            raise Misuse("this task has its submission")
        if not isinstance(code, str):
            raise Misuse("code must be text")


def _told(verdict: Verdict, *, profiled: bool) -> str:
    reward = "" if verdict.reward is None else f"\nReward: {verdict.reward:.4f}."
    return feedback(verdict, profiled=profiled) + reward
