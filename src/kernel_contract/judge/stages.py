"""A verdict, stage by stage. Most candidates fail in the first few, so those cost least."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from kernel_contract.core.verdict import Verdict
from kernel_contract.judge.crashes import Cheat, OutOfTime
from kernel_contract.judge.evaluation import Ending, Evaluation
from kernel_contract.judge.room import Size


@dataclass(frozen=True)
class Stage:
    run: Callable[[Evaluation], Ending | None]
    room: Size  # It holds GPU memory for calls of this size, and only while it runs.
    applies: Callable[[Evaluation], bool] = bool


STAGES = (
    Stage(Evaluation.screen, "none"),
    Stage(Evaluation.rehearse, "none", attrgetter("to_be_rehearsed")),
    Stage(Evaluation.build, "none"),
    Stage(Evaluation.confirm_build_failure, "reduced", attrgetter("build_failure")),
    Stage(Evaluation.check_values, "full"),
    Stage(Evaluation.count_wrong_work_reduced, "reduced", attrgetter("is_wrong_and_slow")),
    Stage(Evaluation.count_wrong_work, "full", attrgetter("wrong")),
    Stage(Evaluation.count_own_work, "full"),
    Stage(Evaluation.probe_at_full_size, "full"),
    Stage(Evaluation.run_gates, "reduced", attrgetter("gates_left")),
    Stage(Evaluation.time, "full", attrgetter("to_be_timed")),  # Its rounds have the GPU alone.
)


def verdict_of(evaluation: Evaluation, blank: Verdict, *, time_accepted: bool = False) -> Verdict:
    """`blank` has the fields that do not depend on the candidate."""
    ending = None
    try:
        for stage in STAGES:
            if ending is None and stage.applies(evaluation):
                evaluation.hold(stage.room)
                ending = stage.run(evaluation)
    except Cheat as cheat:
        ending = Ending("cheat", str(cheat))
    except OutOfTime:
        ending = evaluation.out_of_time()
    verdict = evaluation.verdict(ending, blank)
    only_accepted = verdict.loose_pass and verdict.outcome != "pass"
    return evaluation.timed_loosely(verdict) if time_accepted and only_accepted else verdict
