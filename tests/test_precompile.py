"""Kernels are compiled ahead on idle cores. The judge runs in this process, so that the test can wait for that."""

import gc
import os
import time
import weakref
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from sources import elementwise, problem, with_init

from kernel_contract.core.jobs import Verify
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe
from kernel_contract.core.settings import Settings
from kernel_contract.judge import ahead, memory, planning, precompiler
from kernel_contract.judge.findings import Findings
from kernel_contract.judge.gating import Gating
from kernel_contract.judge.judge import Judge
from kernel_contract.judge.oracle import Oracle
from kernel_contract.judge.rehearsals import Rehearsals
from kernel_contract.judge.room import Room
from kernel_contract.judge.self_check import SelfCheck
from kernel_contract.judge.session import Session
from kernel_contract.judge.supply import Runners
from kernel_contract.judge.track import Timer, Track
from kernel_contract.sandbox import usage
from kernel_contract.sandbox.fork_server import ForkServer
from kernel_contract.sandbox.process import Runner
from kernel_contract.scheduler.lease import Lease
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

RELU = problem("torch.relu(x)", top="rows, cols = 4, 32")
ROWS, COLS = (512, 16384) if torch.cuda.is_available() else (64, 2048)
LARGE = problem("torch.relu(x)", top=f"rows, cols = {ROWS}, {COLS}")


@contextmanager
def judge_with(**settings):
    with closing(ForkServer("kernel_contract.runner.main", "0" * torch.cuda.is_available(), lambda: None)) as server:
        judge = Judge(Settings(baseline="none", **settings), server)
        yield lambda task, reply: judge.run(Verify("task", task, 1, reply)).verdict


@pytest.fixture(scope="module")
def own_judge():
    with judge_with(memory_limit_gb=2) as judge:
        yield judge


@pytest.fixture
def compiled(monkeypatch):
    """Counts kernels before the precompiler starts, when it has ended, and after the gates."""
    counts, start, close = [], Rehearsals.start, Session.close

    def count(runner):
        counts.append(len(list(runner.scratch.rglob("*.cubin"))))

    def waiting(rehearsals, runner, request):
        counts.clear()
        count(runner)
        start(rehearsals, runner, request)
        deadline = time.monotonic() + 60
        while time.sleep(0.2) or usage.members(runner.companion.pid):
            assert time.monotonic() < deadline
            runner.companion.watch()
        count(runner)

    monkeypatch.setattr(precompiler, "idle_cores", lambda: 2)
    monkeypatch.setattr(Rehearsals, "start", waiting)
    monkeypatch.setattr(Session, "close", lambda session: (count(session.runner), close(session)))
    return counts


def test_compiling_is_done_without_the_gpu(own_judge, monkeypatch):
    sessions, known, appeared, ready, claim = [], set(), [], Session.ready, Lease._claim

    def noting(lease, **changes):
        """Each new binary is put down to the turn that now ends."""
        new = {path for each in sessions if each.has_runner for path in each.runner.scratch.rglob("*.cubin")} - known
        known.update(new), appeared.extend([lease.turn] * len(new))
        claim(lease, **changes)

    monkeypatch.setattr(precompiler, "cores_for", lambda task: 0)
    monkeypatch.setattr(precompiler, "pays", lambda task, text: False)
    monkeypatch.setattr(Session, "ready", lambda session: sessions.append(session) or ready(session))
    monkeypatch.setattr(Lease, "_claim", noting)
    assert own_judge(RELU, elementwise("x")).outcome == "wrong"
    assert set(appeared) == {"none"}


def test_the_gates_find_their_kernels_compiled(own_judge, compiled):
    assert own_judge(RELU, elementwise()).outcome == "pass"
    before, ahead, after = compiled
    assert before < ahead == after


def test_no_kernel_is_compiled_by_both_the_runner_and_its_rehearsal(own_judge, monkeypatch):
    """Each compilation lingers before it is stored, so the two would meet in most of them."""
    noting = """
    def note(stage, *args, real=triton.backends.nvidia.compiler.CUDABackend.make_cubin):
        with open(os.path.dirname(__file__) + "/compiled", "a") as log:
            print(args[1]["hash"], os.getpgid(0), file=log)
        __import__("time").sleep(0.2)
        return real(stage, *args)

    triton.backends.nvidia.compiler.CUDABackend.make_cubin = note
    """
    lines, close = [], Session.close

    def reading(session):
        lines.extend((session.runner.scratch / "compiled").read_text().splitlines())
        close(session)

    monkeypatch.setattr(precompiler, "pays", lambda task, text: False)
    monkeypatch.setattr(precompiler, "idle_cores", lambda: 2)
    monkeypatch.setattr(Session, "close", reading)
    assert own_judge(RELU, elementwise(top=noting)).outcome == "pass"
    kernels, groups = zip(*map(str.split, lines), strict=True)
    assert len(set(kernels)) == len(kernels) and len(set(groups)) == 2


def test_a_stalled_rehearsal_costs_the_candidate_only_a_short_wait(own_judge, monkeypatch):
    stall = """
    def stall(stage, *args, real=triton.backends.nvidia.compiler.CUDABackend.make_cubin):
        if os.getpid() != os.getpgid(0) and not os.path.exists("stalled"):  # One of the rehearsal's compilers.
            os.mkdir("stalled")
            __import__("time").sleep(600)
        return real(stage, *args)

    triton.backends.nvidia.compiler.CUDABackend.make_cubin = stall
    """
    start = Rehearsals.start

    def until_stalled(rehearsals, runner, request):
        start(rehearsals, runner, request)
        while not (runner.scratch / "stalled").exists():
            time.sleep(0.05)

    monkeypatch.setattr(precompiler, "pays", lambda task, text: False)
    monkeypatch.setattr(precompiler, "idle_cores", lambda: 1)
    monkeypatch.setattr(Rehearsals, "start", until_stalled)
    assert own_judge(RELU, elementwise(top=stall)).outcome == "pass"


def test_cores_that_fall_idle_later_go_to_a_candidate_that_is_slow_to_compile(own_judge, monkeypatch):
    idle, started = iter([0, 0]), []
    monkeypatch.setattr(precompiler, "pays", lambda task, text: False)
    monkeypatch.setattr(precompiler, "cores_for", lambda task: next(idle, 3))
    monkeypatch.setattr(ahead, "_WORTH_ANOTHER_LOOK", 0)
    monkeypatch.setattr(Rehearsals, "start", lambda rehearsals, runner, request: started.append(request))
    assert own_judge(RELU, elementwise()).outcome == "pass"
    (request,) = started
    assert request.rehearsals and request.processes == 3


@pytest.mark.slow
def test_a_precompiler_past_its_memory_limit_is_ended_and_costs_the_candidate_nothing(own_judge, compiled, monkeypatch):
    lost, lose = [], Runner._lose
    monkeypatch.setattr(Runner, "_lose", lambda runner, reason: lost.append(reason) or lose(runner, reason))
    hoard = "if x.is_meta: __import__('signal').alarm(0); held = b'1' * (2 << 30); __import__('time').sleep(600)"
    assert own_judge(RELU, elementwise(before=hoard)).outcome == "pass"
    assert "host memory limit" in lost[0]


@pytest.fixture
def rooms(monkeypatch):
    """The sizes that stages ask room for, on a task whose memory is scarce."""
    asked, real = [], Room.__init__

    def scarce(room, *arguments, **options):
        real(room, *arguments, **options)
        room.scarce = True

    monkeypatch.setattr(Room, "__init__", scarce)
    monkeypatch.setattr(Room, "hold", lambda room, size, release=None: asked.append(size))
    monkeypatch.setattr(precompiler, "pays", lambda task, text: True)
    monkeypatch.setattr(SelfCheck, "before_charging", lambda *arguments: None)  # A control has room of its own.
    return asked


AT_FULL = f"x.shape == ({ROWS}, {COLS})"


@pytest.mark.parametrize(
    ("slow", "before", "last_room", "outcome", "share"),
    [
        (False, "pass", "full", "wrong", 1),
        (True, "pass", "reduced", "wrong", 1),
        (True, f"assert {AT_FULL}", "full", "wrong", 1),
        (True, f"if {AT_FULL}: apply(x, y, 1); return x.exp()", "full", "cheat", 0),
        (True, f"if not {AT_FULL}: apply(x, y, 1); return x.exp()", "full", "wrong", 1),
    ],
    ids=["quick", "any size", "only its own size", "a library at its own size", "a library at other sizes"],
)
def test_a_wrong_answer_is_counted_at_a_reduced_size_only_if_it_is_slow_and_does_all_the_work(
    own_judge, rooms, monkeypatch, slow, before, last_room, outcome, share
):
    monkeypatch.setattr("kernel_contract.judge.hangs.Allowance.is_slow", slow)
    verdict = own_judge(LARGE, elementwise("x + 1", before=before).replace("1024", "16384"))
    assert (rooms[-1], verdict.outcome, verdict.own_share) == (last_room, outcome, share), verdict.reason


def test_a_kernel_that_does_not_compile_takes_no_runner_and_no_room(own_judge, rooms, monkeypatch):
    monkeypatch.setattr(Runners, "for_candidate", None)
    verdict = own_judge(LARGE, elementwise("tl.relu(x)"))
    assert verdict.outcome == "error" and "has no attribute 'relu'" in verdict.reason
    assert set(rooms) == {"none"} and "rlimits" in verdict.confinement


def with_slow_compiles(condition, burn="while True: pass"):
    """A wrong answer, whose kernels keep the compiler busy if the condition holds."""
    slow = f"import time\n\n\ndef slow(**_):\n    {burn}"
    listen = f"triton.knobs.compilation.listener = slow if {condition} else None"
    return elementwise("x + 1", top=slow, before=listen)


BURNS = {
    "in Triton": "while time.process_time() < 4: pass",
    "in its assembler": "os.system('while :; do :; done')",
    "in a pass, which prints its module": "os.write(2, b'.' * (2 << 20))\n    while True: pass",
    "waiting for a core": "time.sleep(3)",
    "beside other judges": "while time.process_time() < 3: pass",
}


@pytest.mark.parametrize("how", BURNS)
def test_a_kernel_that_compiles_for_longer_than_the_timeout_takes_no_room(rooms, monkeypatch, how):
    monkeypatch.setattr(Lease, "had_company", how == "beside other judges")
    with judge_with(timeout=2) as judge:
        verdict = judge(RELU, with_slow_compiles("x.is_meta", BURNS[how]))
    if not how.startswith("in "):
        assert verdict.outcome == "wrong"
    else:
        assert "compiling one of its kernels timed out after 2 s" in verdict.reason and verdict.outcome == "error"
        assert set(rooms) == {"none"}


@pytest.mark.parametrize(("condition", "outcome"), [("x.data_ptr() >= 0", "error"), ("not x.data_ptr()", "wrong")])
def test_a_slow_compile_that_needs_confirming_is_not_waited_for_twice(rooms, monkeypatch, condition, outcome):
    limits, ask, request = [], Runner.ask, Runners.rehearse
    monkeypatch.setattr(Lease, "had_company", False)
    monkeypatch.setattr("kernel_contract.judge.session._SECONDS_TO_CONFIRM", 6)
    monkeypatch.setattr(Runners, "rehearse", lambda self, asked: request(self, replace(asked, first_limit=1)))
    monkeypatch.setattr(Runner, "ask", lambda *given: limits.append(given[2]) or ask(*given))
    with judge_with(timeout=600) as judge:
        verdict = judge(RELU, with_slow_compiles(condition))
    assert verdict.outcome == outcome and limits[-1] == (6 if outcome == "error" else 600)
    assert ("compiling one of its kernels timed out" in verdict.reason) == (outcome == "error")


def test_the_first_call_does_not_wait_for_a_slow_kernel_of_a_later_one(own_judge, rooms, monkeypatch):
    wait = Runner.wait
    monkeypatch.setattr(Runner, "wait", lambda runner, seconds: wait(runner, 30))
    monkeypatch.setattr(Runner, "_lose", None)
    monkeypatch.setattr(precompiler, "idle_cores", lambda: 3)
    reduced = f"x.numel() < {ROWS * COLS}"
    reply = with_slow_compiles(f"x.is_meta and {reduced}").replace("BLOCK=1024", f"BLOCK=1024 << ({reduced})")
    assert own_judge(LARGE, reply).outcome == "wrong"


def test_kernels_before_a_graph_are_rehearsed(own_judge, rooms):
    once = "triton.knobs.compilation.listener = lambda cache_hit, **_: 1 / (cache_hit or x.is_meta)"
    slowly = "x.is_meta and os.register_at_fork(after_in_child=lambda: __import__('time').sleep(1))"
    reply = elementwise("x + 1", before=f"{once}\n{slowly}", after="return torch.cuda.CUDAGraph() if x.is_meta else y")
    assert own_judge(RELU, reply).outcome == "wrong"


def test_other_code_that_does_not_build_never_waits_for_full_size(own_judge, rooms):
    verdict = own_judge(LARGE, elementwise(before="x.shape[5]"))
    assert verdict.outcome == "error" and "IndexError" in verdict.reason
    assert "full" not in rooms


@pytest.mark.parametrize(
    ("body", "launch"),
    [
        ("tl.relu(x)", "try:\n    x.sum().item()\nexcept RuntimeError:\n    other[(1,)](x, 0)"),
        ("tl.static_assert(not N)", "other[(1,)](x, x.is_meta)"),
        ("tl.relu(x)", "if kernel.warmup(x, x, 1, BLOCK=1024, grid=(1,)) is None:\n    other[(1,)](x, 0)"),
        ("tl.relu(x)", "try:\n    x.is_meta and torch.cuda.CUDAGraph()\nfinally:\n    x.is_meta and other[(1,)](x, 0)"),
    ],
    ids=["another path", "other arguments", "no compiled kernel", "no graph"],
)
def test_a_compile_error_that_only_a_rehearsal_meets_is_not_charged(own_judge, rooms, body, launch):
    other = f"@triton.jit\ndef other(x, N: tl.constexpr):\n    {body}"
    assert own_judge(RELU, elementwise("x + 1", top=other, before=launch)).outcome == "wrong"


def test_the_runner_finds_what_was_rehearsed_and_nothing_is_left(own_judge, rooms, monkeypatch):
    found, close = [], Session.close

    def noting(session):
        found.append((len(list(session.runner.scratch.rglob("*.cubin"))), session.rehearsals.folder))
        close(session)

    monkeypatch.setattr(Session, "close", noting)
    once = "triton.knobs.compilation.listener = lambda cache_hit, **_: 1 / (cache_hit or x.is_meta)"
    assert own_judge(RELU, elementwise("x + 1", before=once)).outcome == "wrong"
    assert found[0][0] == 1 and not os.path.lexists(found[0][1])


def test_what_leaves_the_cache_is_freed_without_the_garbage_collector(own_judge, monkeypatch):
    """It seldom runs, and on a GPU gigabytes would wait for it."""
    own_judge(RELU, elementwise())  # PyTorch's first imports leave frames behind.
    made, real = [], Oracle.__init__

    def noting(oracle, *arguments, **options):
        made.append(weakref.ref(oracle))
        real(oracle, *arguments, **options)

    monkeypatch.setattr(Oracle, "__init__", noting)
    monkeypatch.setattr(memory, "_MAX_ORACLES", 0)
    gc.disable()
    try:
        for number, candidate in enumerate([elementwise(), elementwise("x + 1e-3"), elementwise(before="1 / 0")]):
            own_judge(f"{RELU}# {number}", candidate)
        assert len(made) >= 3 and not any(oracle() for oracle in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("before", ["x.max().item()", f"assert not x.is_meta and x.shape == ({ROWS}, {COLS}), x.shape"])
def test_an_error_of_the_rehearsal_or_of_the_smaller_size_is_not_charged(own_judge, rooms, before):
    assert own_judge(LARGE, elementwise("x + 1", before=before)).outcome == "wrong"
    assert [size for size in rooms if size != "none"][:2] == ["reduced", "full"]


def test_a_large_model_is_constructed_once_and_before_any_room_is_held(own_judge, rooms, monkeypatch):
    monkeypatch.setattr("kernel_contract.judge.session._SLOW_TO_BUILD", 0)
    gain = "self.gain = torch.nn.Parameter(torch.rand(4, 1))"
    task = problem("x * self.gain", init=gain, top="rows, cols = 4, 32")
    broken = with_init(elementwise(), "1 / torch.empty(1).is_meta")
    assert own_judge(task, broken).reason.startswith("on the task's own inputs, ZeroDiv")
    assert set(rooms) == {"none"}
    counted = elementwise(top="made = []", after="raise ValueError(len(made), self.gain.device == x.device)")
    counted = with_init(counted, f"{gain}\nmade.append(1)").replace(
        "raise V", "if x.is_meta: return x\n        raise V"
    )
    assert "ValueError: (1, True)" in own_judge(task, counted).reason


@pytest.mark.parametrize(
    ("before", "steps"),
    [
        ("x.is_meta or x.min() >= 0 or os._exit(1)", ["construct", "take", "way", "construct", "take"]),
        ("x = x + 1 + x.max().item()", ["construct", "take"]),
    ],
    ids=["after a crash", "after a rehearsal's own error"],
)
def test_a_new_runner_constructs_a_large_model_with_no_room_in_hand(own_judge, rooms, monkeypatch, before, steps):
    events, ask = [], Runner.ask
    monkeypatch.setattr("kernel_contract.judge.session._SLOW_TO_BUILD", 0)
    monkeypatch.setattr(Room, "make_way", lambda room: events.append("way"))
    monkeypatch.setattr(Runner, "ask", lambda *given: events.append(getattr(given[1], "ahead", None)) or ask(*given))
    gain = "self.gain = torch.nn.Parameter(torch.rand(1))"
    task = problem("x * self.gain", init=gain, top=f"rows, cols = {ROWS}, {COLS}")
    own_judge(task, with_init(elementwise("x", before=before, after="return y * self.gain"), gain))
    assert [*filter(None, events)][: len(steps)] == steps


def test_a_model_that_was_constructed_ahead_serves_no_other_seed(own_judge, monkeypatch):
    to_construct, build_ahead = [], Session.build_ahead

    def then_another_seed(session, **options):
        build_ahead(session, **options)
        if not to_construct:
            to_construct.append(session.is_slow_to_build)
            session.start_over(session._oracle)
            to_construct.append(session.is_slow_to_build)

    monkeypatch.setattr("kernel_contract.judge.session._SLOW_TO_BUILD", -1)
    monkeypatch.setattr(Session, "build_ahead", then_another_seed)
    assert own_judge(RELU, elementwise("x + 1")).outcome == "wrong" and to_construct == [False, True]


@pytest.mark.slow
def test_a_kernel_that_fixes_a_width_is_gated_on_fewer_rows(own_judge, monkeypatch):
    monkeypatch.setattr(planning, "_WORTH_ANOTHER_TRY", 0)
    verdict = own_judge(LARGE, elementwise("tl.maximum(x, 0.0)", before=f"assert x.shape[1] == {COLS}"))
    assert verdict.notes[0].startswith("all gates ran with only rows reduced")
    assert verdict.failures.keys() == {"CMP-03", "EXC-01"}


def test_a_gate_makes_no_more_calls_at_full_size_once_it_has_failed_there():
    results = {}
    observer = SimpleNamespace(
        observe=lambda probe: results.setdefault(probe, SimpleNamespace(failed=probe.values == "large"))
    )
    plan = Task(Problem("task", LARGE), torch.device("cpu"), "contract").plan((), 1 << 12)
    Gating(observer, None, ("CMP-01", "EXC-01"), paper=False).run_large(plan)
    assert [(probe.values, bool(probe.poison)) for probe in results] == [
        ("own", False),
        ("signed", False),
        ("large", False),
        ("own", True),
    ]


@pytest.mark.parametrize(("fails_at_full", "last"), [(False, True), (True, False)])
def test_a_vast_shape_comes_after_every_gates_calls_at_full_size(fails_at_full, last):
    shapes, vast = [], (("rows", 3 * ROWS),)

    def observe(probe):
        shapes.append(probe.shape)
        return SimpleNamespace(failed=fails_at_full and probe.config is not None)

    plan = Task(Problem("task", LARGE), torch.device("cpu"), "contract").plan((), 1 << 12)
    plan = replace(plan, on_gpu=True, configs=1, vast=(vast, (("rows", 4 * ROWS),)))
    Gating(SimpleNamespace(observe=observe), None, ("CMP-03", "EXC-01"), paper=False).run_large(plan, [vast])
    assert shapes == [(), (), *[vast] * last]


def test_a_case_that_is_too_large_for_the_cache_is_kept_from_one_config_to_the_next(monkeypatch):
    monkeypatch.setattr("kernel_contract.judge.oracle._MAX_CACHED_CASE_BYTES", 0)
    oracle = Oracle(Task(Problem("task", RELU), torch.device("cpu"), "contract"), 0, tf32=False)
    kept = weakref.ref(oracle.case(Probe(config=0)))
    assert oracle.case(Probe(config=1)) is kept()
    oracle.case(Probe(values="large"))
    assert kept() is None


def test_a_call_that_would_crowd_others_waits_for_its_kernel_first(own_judge, monkeypatch):
    counts, fit = [], Room.fit
    runners, start = [], Rehearsals.start
    monkeypatch.setattr(precompiler, "idle_cores", lambda: 2)
    monkeypatch.setattr(Rehearsals, "start", lambda *given: (start(*given), runners.append(given[1])))
    monkeypatch.setattr(Room, "would_crowd", lambda room, shape: bool(runners))

    def noting(room, shape):
        counts.extend(len(list(each.scratch.rglob("*.cubin"))) for each in runners)
        fit(room, shape)

    monkeypatch.setattr(Room, "fit", noting)
    assert own_judge(RELU, elementwise()).outcome == "pass"
    assert counts[0] == counts[-1] > 1


def test_a_named_baseline_is_compiled_ahead_for_all_judges(monkeypatch, tmp_path):
    monkeypatch.setattr("kernel_contract.judge.findings.cache_folder", lambda: tmp_path)
    source = problem(
        "x.softmax(1)", top="rows, cols = 4, 32\ncontract = {'baseline': 'kernel_contract.demo.right:ModelNew'}"
    )
    oracle = Oracle(Task(Problem("task", source), torch.device("cpu"), "contract"), 0, tf32=False)
    with closing(ForkServer("kernel_contract.runner.main", "", lambda: None)) as server:
        runners, lease = Runners(server, on_gpu=False, strict=False), Lease(None, lambda: None)
        timer = Timer(Track(runners, lease, None, Findings({}), Settings(), lambda: None), None, oracle)
        timer.prepare()
        timer.rehearse()
        assert timer.track.baseline._rehearsal.wait(60).failure is None
        timer.track.baseline.close()
    assert [path.name for path in tmp_path.rglob("*.cubin")] == ["softmax_rows.cubin"]


def test_an_input_at_an_edge_overlaps_no_other(own_judge, monkeypatch):
    at_edges = Plan.at_edges
    monkeypatch.setattr(Plan, "at_edges", lambda plan, base: at_edges(replace(plan, on_gpu=True), base))
    assert own_judge(RELU, elementwise()).outcome == "pass"
