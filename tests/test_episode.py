"""Episodes that go on after a pass, and the feedback that helps with speed."""

import pytest
import torch
from gymnasium.utils.env_checker import check_env
from sources import RELU, elementwise, inline_cuda

from kernel_contract import KernelContractEnv, Verdict
from kernel_contract.core.best import Best
from kernel_contract.core.verdict import KernelUsage, Resources, Timing
from kernel_contract.env.feedback import feedback
from kernel_contract.judge.resources import occupancy

SLOW = elementwise(launch="for _ in range(30):\n    apply(x, y)", after="return y.clone()")


def timed(reward, milliseconds=None, share=1.0, **more):
    timing = milliseconds and Timing(baseline="eager", baseline_ms=1, candidate_ms=milliseconds, noise=0.02, calls=9)
    return Verdict(
        task="t", outcome="pass", reward=reward, timing=timing, own_share=share, seed=4242, profile="contract", **more
    )


def test_gains_add_up_to_the_best_and_noise_gains_nothing():
    best = Best()
    steps = [timed(-1), timed(None), timed(-2), timed(1.5, 0.6), timed(1.51, 0.594), timed(1, 1), timed(1.7, 0.5)]
    assert [best.take(step, "gain") for step in steps] == [-1, None, 0, 2.5, 0, 0, pytest.approx(0.2)]
    assert best.reward == 1.7 and best.take(timed(1, 1), "own") == 1
    assert Best().take(timed(0.8, 1, share=0.8), "gain") == 0.8


def test_it_passes_check_env(verifier, relu):
    env = KernelContractEnv([relu], verifier=verifier, max_turns=3, stop_on_pass=False, pay="gain")
    check_env(env, skip_render_check=True)
    assert env.reset()[1]["best_reward"] == 0


def test_the_same_kernel_again_is_not_judged_and_gains_nothing(borrowed, relu):
    env = KernelContractEnv([relu], max_turns=3, stop_on_pass=False, pay="gain")
    env.reset(seed=0)
    first, again, last = map(env.step, [elementwise(), f"Faster:\n```python\n# Tuned.\n{elementwise()}```", "no code"])
    assert [step[1:3] for step in (first, again, last)] == [(first[4]["verdict"].reward, False), (0, False), (0, True)]
    assert last[4]["best_reward"] == first[1] >= 0.5 and len(borrowed.judged) == 2
    assert "registers, no spills, occupancy 100%" in first[0] and "make it faster" in first[0]


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "expected"),
    [
        (128, 32, 0, 1),
        (256, 128, 0, 0.25),
        (32, 16, 0, 0.5),
        (128, 33, 0, 0.75),
        (256, 32, 200_000, 0.125),
        (0, 32, 0, None),
    ],
)
def test_occupancy(threads, registers, shared, expected):
    kernel = KernelUsage(name="k", threads=threads, registers=registers, shared_bytes=shared)
    assert occupancy(kernel, torch.device("cpu")) == expected


def test_a_profile_is_short_and_slowest_first():
    kernels = [KernelUsage(name="_Z5scalePf", registers=255, spill_bytes=96, occupancy=0.125)]
    times = {f"k{n}": 0.001 for n in range(40)} | {"_Z5scalePf": 1.25}
    resources = Resources(kernels=kernels, kernel_ms=times, library_ms={"add": 0.01, "mm": 0.5})
    lines = feedback(timed(1, 2, resources=resources, speed_of_light=0.25)).splitlines()
    assert lines[1:3] == [
        "A call takes 2.00 ms, the baseline 1.00 ms.",
        "- scale: 1.25 ms, 255 registers, 96 bytes spilled, occupancy 12%",
    ]
    assert lines[-2:] == ["- and 36 more kernels", "- library operators: 510 us (mm, add)"] and len(lines) == 9


@pytest.mark.gpu
def test_a_faster_kernel_gains_and_each_part_has_its_time(verifier, write):
    task = write(RELU.replace("8, 512", "4096, 4096"))
    env = KernelContractEnv([task], verifier=verifier, max_turns=2, stop_on_pass=False, pay="gain")
    env.reset(seed=0)
    slow, fast = env.step(SLOW), env.step(elementwise())
    found = slow[4]["verdict"]
    assert found.resources.kernel_ms["kernel"] > 5 * found.resources.library_ms["clone"] > 0
    assert 0.7 < found.resources.kernel_ms["kernel"] / found.timing.candidate_ms <= 1
    assert fast[1] > 0.2 and "the floor" in fast[0] and "library operators" not in fast[0]


@pytest.mark.gpu
def test_a_cuda_kernel_has_its_time_and_occupancy(judge):
    assert "registers, no spills, occupancy 100%" in feedback(judge(RELU, inline_cuda())).splitlines()[2]
