"""Generated programs run under limits, with bubblewrap if it works here and always without it."""

import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from transformer.evaluation.code_evaluation.sandbox import Limits, Sandbox, open_sandbox

LIMITS = Limits(seconds=10, megabytes=128)


@pytest.fixture(params=["plain", "best available"])
def sandbox(request, tmp_path, monkeypatch):
    """Yield a sandbox, and then check that it left no folder and no process."""
    folders = tmp_path / "folders"
    folders.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folders))
    yield Sandbox(LIMITS, None) if request.param == "plain" else open_sandbox(LIMITS)
    assert not list(folders.iterdir())
    assert not [path for path in working_directories() if path.startswith(str(folders))]


def working_directories():
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            yield os.readlink(link)
        except OSError:
            continue


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("print('é'); open('note', 'w').write('x')", "passed"),
        ("import os; assert not os.listdir() and not os.environ", "passed"),
        ("import threading; t = threading.Thread(); t.start(); t.join()", "passed"),
        ("assert 1 + 1 == 3", "AssertionError"),
        ("print('passed'); exit(0)", "exited early"),
        ("import os; os._exit(0)", "exited early"),
        ("hog = bytearray(200 * 2**20)", "out of memory"),
        ("print('x' * 2**21); print('x', flush=True)", "too much output"),
        ("import os; os.fork() or os._exit(0)", "PermissionError"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
    ],
)
def test_only_a_program_that_reaches_its_end_passes(sandbox, program, outcome):
    assert sandbox.run(program).partition(":")[0] == outcome


@pytest.mark.parametrize("program", ["while True: pass", "import time; time.sleep(60)"])
def test_a_program_that_does_not_end_is_stopped(sandbox, program):
    sandbox.limits = LIMITS._replace(seconds=0.05)
    assert sandbox.run(program) == "timed out"


def test_files_and_the_network_are_cut_off_exactly_if_bubblewrap_is_used(sandbox, tmp_path):
    (tmp_path / "private").write_text("x")
    with socket.create_server(("127.0.0.1", 0)) as server:
        programs = [
            f"open({str(tmp_path / 'private')!r}).read()",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            f"import socket; socket.create_connection({server.getsockname()})",
        ]
        passed = [sandbox.run(program) == "passed" for program in programs]
    assert passed == [not sandbox.bubblewrap] * 3


@pytest.mark.parametrize(
    ("path", "reason"), [(None, "is not installed"), (shutil.which("false"), "does not work here")]
)
def test_going_without_bubblewrap_gives_a_warning(path, reason, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "which", lambda name: path)
    assert open_sandbox(LIMITS).bubblewrap is None
    assert f"can reach your files and the network, because bubblewrap {reason}" in caplog.text
