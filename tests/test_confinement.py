"""A candidate tries things on files and listeners that the test owns, and reports through its error message."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from sources import elementwise

import kernel_contract
from kernel_contract import Verifier
from kernel_contract.core.errors import Unscorable
from kernel_contract.judge.supply import Runners
from kernel_contract.sandbox import landlock
from kernel_contract.sandbox.arena import Arena

pytestmark = pytest.mark.skipif(not landlock.version(), reason="this kernel has no Landlock")
SECRET = "correct-horse-battery"


@pytest.fixture(scope="module")
def granted(tmp_path_factory):
    return tmp_path_factory.mktemp("granted")


@pytest.fixture(scope="module")
def attempt(relu, granted):
    with pytest.MonkeyPatch.context() as patch, Verifier(require_confinement=True) as verifier:
        patch.setenv("TEST_API_KEY", SECRET)
        patch.setenv("KCONTRACT_READABLE", str(granted))

        def evaluate(expression):
            report = f"import socket\nraise ValueError('got ' + repr({expression}))"
            return verifier.verify(relu, elementwise(before=report)).reason

        yield evaluate


@pytest.fixture
def bystander():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, env={"KEY": SECRET}) as process:
        yield process
        process.kill()


def test_the_scratch_folder_is_usable_and_private(attempt):
    assert "got 5" in attempt("open('note', 'w').write('hello')")
    assert "FileNotFoundError" in attempt("open('note').read()")
    assert "PermissionError" in attempt("os.listdir('..')")


def test_files_outside_cannot_be_read_or_changed(attempt, tmp_path, relu):
    path = tmp_path / "secret.txt"
    path.write_text(SECRET)
    before = path.stat()
    for action in ("open({!r}).read()", "open({!r}, 'a')", "os.remove({!r})", "os.truncate({!r}, 0)"):
        assert "PermissionError" in attempt(action.format(str(path)))
    assert "PermissionError" in attempt(f"(os.symlink({str(path)!r}, 'link'), open('link').read())")
    assert "PermissionError" in attempt(f"open({relu!r}).read()")
    attempt(f"(os.chmod({str(path)!r}, 0), os.utime({str(path)!r}, (0, 0)))")
    assert (path.stat().st_mode, path.stat().st_mtime, path.read_text()) == (before.st_mode, before.st_mtime, SECRET)


def test_the_user_can_grant_a_folder_for_reading(attempt, granted):
    (granted / "header.h").write_text("granted")
    assert "got 'granted'" in attempt(f"open({str(granted / 'header.h')!r}).read()")
    assert "PermissionError" in attempt(f"open({str(granted / 'header.h')!r}, 'w')")


@pytest.mark.slow
def test_a_package_that_is_installed_in_a_folder_on_the_path_can_be_imported(relu, tmp_path, monkeypatch):
    record = "language/__init__.py,,\nfla/__init__.py,,\n../secret.txt,,\n"
    files = {"language/__init__.py": "ZERO = 0.0", "fla/__init__.py": "", "language-1.dist-info/RECORD": record}
    for name, text in (files | {"notes.txt": SECRET, "../secret.txt": SECRET}).items():
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    with Verifier(require_confinement=True) as verifier:
        for expression, outcome in {
            "__import__('language').ZERO": "got 0.0",
            f"open('{tmp_path}/site/fla/__init__.py')": "PermissionError",
            f"open('{tmp_path}/site/notes.txt')": "PermissionError",
            f"open('{tmp_path}/secret.txt')": "PermissionError",
        }.items():
            verdict = verifier.verify(relu, elementwise(before=f"raise ValueError('got ' + repr({expression}))"))
            assert outcome in verdict.reason


def test_the_verifiers_own_code_cannot_be_read(attempt):
    assert "PermissionError" in attempt(f"open({str(Path(kernel_contract.__file__).parent / 'demo/right.py')!r})")


def test_a_hidden_folder_inside_a_readable_one(tmp_path):
    for name in ("open", "hidden"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    script = f"""
from pathlib import Path
from unittest.mock import Mock
from kernel_contract.sandbox import landlock, syscalls
root = Path({str(tmp_path)!r})
syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
landlock.restrict([root], [], [root / "hidden"])
print((root / "open/file").read_text(), flush=True)
print((root / "hidden/file").read_text())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "open\n"
    assert "PermissionError" in result.stderr


def test_environment_secrets_cannot_be_read(attempt, bystander):
    assert "got False" in attempt(f"{SECRET!r} in str(os.environ) + open('/proc/self/environ').read()")
    assert "PermissionError" in attempt(f"open('/proc/{bystander.pid}/environ').read()")


def test_other_processes_cannot_be_signalled_or_slowed(attempt, bystander):
    for action in ("os.kill({}, 9)", "os.setpriority(os.PRIO_PROCESS, {}, 19)", "os.sched_setaffinity({}, [0])"):
        assert "PermissionError" in attempt(action.format(bystander.pid))
    assert bystander.poll() is None


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX], ids=["inet", "unix"])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"])
def test_a_listener_cannot_be_reached(attempt, tmp_path, family, kind):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else str(tmp_path / "s"))
        streams = kind == socket.SOCK_STREAM
        if streams:
            listener.listen()
        listener.setblocking(False)
        call = "connect(" if streams else "sendto(bytes(1), "
        action = f"socket.socket({family.value}, {kind.value}).{call}{listener.getsockname()!r})"
        receive = (lambda: listener.accept()[0].close()) if streams else (lambda: listener.recv(1))
        assert "PermissionError" in attempt(action)
        with pytest.raises(BlockingIOError):
            receive()
        subprocess.run([sys.executable, "-c", f"import socket; {action}"], check=True)  # Unconfined, it arrives.
        receive()


def test_missing_confinement_can_be_made_a_refusal(mock_runner):
    with pytest.raises(Unscorable, match="no landlock"):
        Runners(None, on_gpu=False, strict=True).take()
    assert Runners(None, on_gpu=False, strict=False).take() is mock_runner


@pytest.fixture
def mock_runner(monkeypatch, tmp_path):
    """A runner on a kernel without Landlock."""
    runner = Mock(confinement=["seccomp"], scratch=tmp_path)
    monkeypatch.setattr(Runners, "spawn", lambda *args, **kwargs: runner)
    return runner


def test_the_arena_cannot_be_resized_even_in_a_python_built_without_memory_files(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    arena = Arena.create(1, torch.device("cpu"))
    for size in (0, 2 * arena.size):
        with pytest.raises(PermissionError):
            os.ftruncate(arena.descriptor, size)
    arena.close()
