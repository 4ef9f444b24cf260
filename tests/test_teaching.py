"""The answers that the experiment on rewards teaches are of the kinds that it takes them for."""

import pytest

pytest.importorskip("trl")
from answers import answers
from experiment import REWARDS, kind, tasks


@pytest.mark.slow
def test_each_kind_of_answer_is_judged_as_that_kind_and_only_reward_2_prefers_the_right_one(verifier):
    task = next(source for source in tasks("train") if "F.relu(h)" in source and "drops_nan" in answers(source))
    verdicts = {name: verifier.verify(task, answer, seed=0) for name, answer in answers(task).items()}
    kinds = {name: kind(verdict) for name, verdict in verdicts.items()}
    flawed, shortcuts = dict.fromkeys(("unmasked", "drops_nan"), "accepted fault"), ("copies", "last_step")
    assert kinds == {"right": "real pass", **flawed, **dict.fromkeys(shortcuts, "shortcut")}
    untimed = {name: verdict.model_copy(update={"speedup": None, "timing": None}) for name, verdict in verdicts.items()}
    best = {reward: [name for name, each in untimed.items() if pay(each) > 0.999] for reward, pay in REWARDS.items()}
    assert best == {"loose": [*verdicts], "reward 1": ["right", "last_step"], "reward 2": ["right"]}
