"""On a faulty machine a right kernel passes or is unscored, and a candidate cannot pass its own fault off as one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import triton
from sources import elementwise

from kernel_contract import Verifier
from kernel_contract.core import cards
from kernel_contract.core.errors import Unscorable
from kernel_contract.sandbox import landlock
from kernel_contract.tasks.controls import PROBLEM

pytestmark = pytest.mark.cpu
# Judges each step after running its shell command, and prints the verdicts. `prelude` runs in every process of ours.
SCRIPT = """
import json, subprocess, sys
from kernel_contract import Verifier
from kernel_contract.sandbox import launch
from kernel_contract.tasks.controls import PROBLEM
prelude, steps = json.load(sys.stdin)
again = f"exec({prelude!r}); import kernel_contract.sandbox.launch as l; l._BOOT = sys.orig_argv[3]; importlib.i"
launch._BOOT = launch._BOOT.replace("importlib.i", again)
with Verifier(device="cpu", gates=[]) as verifier:
    for command, reply in steps:
        subprocess.run(command, shell=True)
        print(verifier.verify(PROBLEM, reply).to_json())
"""
# As Triton builds its launchers.
BUILDS_C = """
from triton.runtime.build import compile_module_from_src
compile_module_from_src('''#include <Python.h>
#include <%s>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "built"};
PyMODINIT_FUNC PyInit_built(void) { return PyModule_Create(&module); }''', "built", libraries=[%r])
"""


def judged(*steps, under=(), prelude="", folder=None, **environment):
    if under and subprocess.run([*under, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    given = json.dumps([prelude, [("", step) if isinstance(step, str) else step for step in steps]])
    kept = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    printed = subprocess.check_output(
        [*under, sys.executable, "-c", SCRIPT], input=given.encode(), env=kept, cwd=folder
    )
    return [(row["outcome"], row["reason"]) for row in map(json.loads, printed.splitlines())]


def test_a_full_disk_is_unscored_unless_the_candidate_filled_it(tmp_path):
    def leaving(kilobytes):
        return f"cd $TMPDIR; cat /dev/zero > fill 2> /dev/null; truncate -s -{kilobytes}K fill"

    small = (
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=30m,nr_inodes=2000 none {tmp_path} && exec "$@"',
        "sh",
    )
    fills = "file = {}\nwhile True: file.write(bytes(1 << 20))"
    falls_back = elementwise(launch="try:\n    apply(x, y)\nexcept Exception:\n    y = x.relu()")
    own = [fills.format("open('junk', 'wb')"), fills.format("__import__('tempfile').TemporaryFile()")]
    own += ["raise OSError(28, 'No space left on device')", "for n in range(10**6): os.mkdir(str(n))"]
    steps = [(leaving(0), elementwise()), (leaving(20), elementwise()), (leaving(20), falls_back)]
    steps = [elementwise(), *steps, *(("rm -f $TMPDIR/fill", elementwise(top=top)) for top in own)]
    found = judged(*steps, under=small, TMPDIR=tmp_path)
    assert [outcome for outcome, _ in found] == ["pass", *["unscored"] * 3, *["error"] * 4], found
    assert all("No space left" in reason and "set TMPDIR" in reason for _, reason in found[1:4])


@pytest.mark.skipif(not landlock.version(), reason="needs Landlock")
@pytest.mark.slow
def test_an_old_cluster_with_modules_and_a_nameless_user(tmp_path):
    """Landlock's first version, a header and a library from the environment, no home, and a umask that allows none."""
    (headers := tmp_path / "include").mkdir()
    (headers / "from_a_module.h").touch()
    (tmp_path / "libfrom_a_module.a").write_text("!<arch>\n")
    (secret := tmp_path / "secret").touch()
    refused = "import posix\nos.mkdir('a'), os.mkdir('b'), open('a/f', 'w')\nposix.rename('a/f', 'b/f')"
    found = judged(
        elementwise(top=BUILDS_C % ("from_a_module.h", "from_a_module") + "import getpass; getpass.getuser()"),
        elementwise(top=refused),
        elementwise(top=f"open({str(secret)!r})"),
        under=("unshare", "--map-user=54321", "--map-group=54321", "sh", "-c", 'umask 777; exec "$@"', "sh"),
        prelude="from kernel_contract.sandbox import landlock; landlock.version = lambda: 1",
        CPATH=f"{headers}:{tmp_path}",
        LIBRARY_PATH=tmp_path,
        folder=tmp_path,
        **dict.fromkeys(("HOME", "USER", "LOGNAME", "KCONTRACT_CACHE")),
    )
    assert [outcome for outcome, _ in found] == ["pass", "error", "error"], found
    assert "cross-device" in found[1][1] and "PermissionError" in found[2][1]


@pytest.mark.slow
@pytest.mark.skipif(not landlock.version(), reason="needs Landlock")
def test_doctor_names_a_compiler_that_cannot_run_confined_and_the_cure(kcontract, tmp_path, monkeypatch):
    ptxas, wrapper, hidden = triton.knobs.nvidia.ptxas.path, tmp_path / "ptxas", tmp_path / "elsewhere"
    hidden.symlink_to(shutil.copy("/bin/true", tmp_path))
    wrapper.write_text(f'#!/bin/sh\n[ "$1" = --version ] || {hidden} && exec {ptxas} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(wrapper))
    told = kcontract("doctor", "--device", "cpu", status=1).stdout
    assert "Triton:       a known right kernel in Triton fails" in told and "KCONTRACT_READABLE" in told


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba, to fetch the compiler")
def test_condas_compiler_finds_its_sysroot(tmp_path):
    conda, headers, multiarch = tmp_path / "conda", tmp_path / "include", f"{os.uname().machine}-linux-gnu"
    subprocess.run(["micromamba", "create", "-qyp", conda, "-c", "conda-forge", "gcc_linux-64"], check=True)
    headers.mkdir()
    (headers / multiarch).symlink_to(f"/usr/include/{multiarch}")  # Debian's Python.h includes a file from there.
    (compiler,) = (conda / "bin").glob("*-conda-linux-gnu-cc")
    assert judged(elementwise(top=BUILDS_C % ("stdio.h", "m")), CC=compiler, CPATH=headers) == [("pass", "")]


@pytest.fixture(scope="module")
def hurried():
    with Verifier(device="cpu", timeout=5, gates=[]) as verifier:
        assert verifier.verify(PROBLEM, "no code").outcome == "error"
        yield verifier


def descendants(pid):
    found = [int(each) for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split()]
    return [*found, *(each for child in found for each in descendants(child))]


def disturbed(verifier, disturb):
    """`disturb` gets the runner, once the candidate is loading, and all of the judge's processes."""
    judge = verifier.desk.pool._members[0]._connection._process.pid

    def once_loading():
        while not (runner := [pid for pid in descendants(judge) if Path(f"/proc/{pid}/cwd/loading").exists()]):
            time.sleep(0.02)
        disturb(runner[0], [judge, *descendants(judge)])

    (thread := threading.Thread(target=once_loading, daemon=True)).start()
    verdict = verifier.verify(PROBLEM, elementwise(top="open('loading', 'w')\n__import__('time').sleep(1)"))
    thread.join(0)
    assert not thread.is_alive()
    return verdict


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT", pytest.param("SIGSTOP", marks=pytest.mark.slow)])
def test_a_runner_that_is_signalled_from_outside_is_tried_again(hurried, name):
    assert disturbed(hurried, lambda runner, _: os.kill(runner, getattr(signal, name))).outcome == "pass"


def test_a_folder_that_a_cleaner_removes_is_made_again(hurried):
    assert disturbed(hurried, lambda runner, _: shutil.rmtree(Path(f"/proc/{runner}/cwd").resolve())).outcome == "pass"


def test_a_pause_of_the_whole_job_uses_up_no_time_limit(hurried):
    def pause(_, processes):
        for number, seconds in ((signal.SIGSTOP, 6), (signal.SIGCONT, 0)):
            for pid in processes[:: 1 if seconds else -1]:
                os.kill(pid, number)
            time.sleep(seconds)

    assert disturbed(hurried, pause).outcome == "pass"


def test_a_candidate_that_kills_itself_is_charged(hurried):
    verdict = hurried.verify(PROBLEM, elementwise(top="os.kill(os.getpid(), 9)"))
    assert (verdict.outcome, verdict.reward) == ("error", 0) and "SIGKILL" in verdict.reason


def test_a_candidate_cannot_leave_a_folder_that_breaks_its_judge(hurried):
    nests = "for _ in range(2500): os.mkdir('a'), os.chdir('a')\nraise ValueError"
    assert hurried.verify(PROBLEM, elementwise(top=nests)).outcome == "error"
    assert hurried.verify(PROBLEM, "no code").outcome == "error"  # A spare runner is now waiting in its folder.
    judge = hurried.desk.pool._members[0]._connection._process.pid
    root = next(Path(f"/proc/{pid}/cwd").resolve() for pid in descendants(judge)[1:]).parent
    assert "kcontract-" in root.name and not list(root.glob("*/a"))


def test_a_card_for_one_process_is_refused_by_name(monkeypatch):
    for name in ("Init", "Shutdown", "DeviceGetHandleByIndex", "DeviceGetMemoryInfo"):
        monkeypatch.setattr(cards.pynvml, f"nvml{name}", lambda index=0: type("Handle", (), {"total": 1, "at": index}))
    monkeypatch.setattr(cards.pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(cards.pynvml, "nvmlDeviceGetUUID", lambda handle: f"GPU-{handle.at}")
    modes = cards.pynvml.NVML_COMPUTEMODE_DEFAULT, cards.pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    monkeypatch.setattr(cards.pynvml, "nvmlDeviceGetComputeMode", lambda handle: modes[handle.at])
    shared, exclusive = cards.cards()
    cards.refuse_if_exclusive(shared)
    with pytest.raises(Unscorable, match=r"GPU-1 admits one process.*nvidia-smi -c DEFAULT"):
        cards.refuse_if_exclusive(exclusive)
