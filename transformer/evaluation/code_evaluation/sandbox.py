"""Run Python programs that a model wrote, each in a contained process."""

from __future__ import annotations

import json
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

PASSED = "passed"
_SCRIPT = Path(__file__).resolve().with_name("contained.py")
_PYTHON = os.path.realpath(sys.executable)
_OUTPUT_BYTES = 2**20  # This limits what a program prints, and each file that it writes.
# A program may take this many times its CPU time on the clock, since the machine may be busy.
_WALL_TIME_FACTOR = 4
_STARTUP_SECONDS = 10
_OUTCOME_BY_SIGNAL = {
    signal.SIGPROF: "timed out",
    signal.SIGALRM: "timed out",
    signal.SIGXFSZ: "too much output",
}


class Limits(NamedTuple):
    """The CPU time and the address space that one program may use."""

    seconds: float
    megabytes: int


class Sandbox:
    """Runs programs under `limits`. `bubblewrap` is the path of `bwrap`, or None to go without."""

    def __init__(self, limits: Limits, bubblewrap: str | None) -> None:
        self.limits = limits
        self.bubblewrap = bubblewrap

    def run(self, program: str) -> str:
        """Return `PASSED` if the program runs to its end, and otherwise the reason why not."""
        token = secrets.token_hex(16)
        wall_seconds = _WALL_TIME_FACTOR * self.limits.seconds
        request = {
            "program": program,
            "token": token,
            "cpu_seconds": self.limits.seconds,
            "wall_seconds": wall_seconds,
            "memory_bytes": self.limits.megabytes * 2**20,
            "output_bytes": _OUTPUT_BYTES,
        }
        # The streams are files, because the limit on output does not apply to a pipe.
        with (
            tempfile.TemporaryDirectory(prefix="mindseq-code-") as folder,
            tempfile.TemporaryFile() as report,
            tempfile.TemporaryFile() as output,
            subprocess.Popen(
                self._command(folder),
                stdin=subprocess.PIPE,
                stdout=report,
                stderr=output,
                cwd=folder,
                env={"PYTHONHASHSEED": "0"},  # The order of a set must not change a score.
                start_new_session=True,
            ) as process,
        ):
            try:
                process.communicate(json.dumps(request).encode(), wall_seconds + _STARTUP_SECONDS)
            except subprocess.TimeoutExpired:  # The program has turned its timers off.
                return "timed out"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            report.seek(0)
            _, has_token, outcome = report.read().decode(errors="replace").partition(token)
            if has_token:
                return outcome
            output.seek(0)
            return _explain_exit(process.returncode, output.read().decode(errors="replace"))

    def _command(self, folder: str) -> list[str]:
        python = [_PYTHON, "-S", "-B", "-X", "utf8", "-c", _SCRIPT.read_text()]
        if not self.bubblewrap:
            return python
        libraries = [
            os.path.join(prefix, name)
            for prefix in ("/", "/usr", sys.base_prefix, os.path.realpath(sys.base_prefix))
            for name in ("lib", "lib64")
        ]
        readable = dict.fromkeys([*libraries, "/etc/ld.so.cache", _PYTHON])
        return [
            *(self.bubblewrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"),
            *(argument for path in readable for argument in ("--ro-bind-try", path, path)),
            # The loader needs this link. Many containers do not allow mounting a whole /proc.
            *("--symlink", _PYTHON, "/proc/self/exe"),
            *("--dev", "/dev", "--bind", folder, folder, "--chdir", folder),
            *("--remount-ro", "/dev", "--remount-ro", "/"),
            *python,
        ]


def open_sandbox(limits: Limits) -> Sandbox:
    """Return a sandbox that can run an empty program. It uses bubblewrap if that works here."""
    trial_limits = limits._replace(seconds=_STARTUP_SECONDS)
    problem = "is not installed"
    if bubblewrap := shutil.which("bwrap"):
        outcome = Sandbox(trial_limits, bubblewrap).run("")
        if outcome == PASSED:
            return Sandbox(limits, bubblewrap)
        problem = f"does not work here ({outcome})"
    if (outcome := Sandbox(trial_limits, None).run("")) != PASSED:
        raise UserError(
            f"generated code cannot be run under limits on this machine ({outcome}). Use Linux "
            "with seccomp on x86-64 or AArch64."
        )
    logger.warning(
        "Generated code can reach your files and the network, because bubblewrap %s. Install a "
        "working bubblewrap, or evaluate in a container that holds nothing of value.",
        problem,
    )
    return Sandbox(limits, None)


def _explain_exit(status: int, output: str) -> str:
    """Return the outcome of a process that ended with no report."""
    for number, outcome in _OUTCOME_BY_SIGNAL.items():
        if status in (-number, 128 + number):  # bubblewrap reports a signal as a shell does.
            return outcome
    if status == 0:
        return "exited early"
    last_line = output.strip().rpartition("\n")[2][:200]
    return f"ended with status {status}: {last_line}".removesuffix(": ")
