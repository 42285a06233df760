"""Start a process in which MindSpore finds the emulator in place of CANN."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.npu_emulator import build, no_compute
from tests.npu_emulator.log import clear_logs

CHECKOUT = Path(__file__).resolve().parents[2]
DEFAULT_CORES = 16
DEFAULT_CARDS = 2


class Card(NamedTuple):
    """What CANN reports about one kind of card."""

    soc_name: str
    gigabytes: int


CARDS = {
    "910a": Card("Ascend910A", 32),
    "a2": Card("Ascend910B3", 64),
    "a3": Card("Ascend910_9391", 64),
    "310p": Card("Ascend310P3", 24),
}


def unavailable_reason():
    """Return why the emulator cannot run here, or None if it can. tests/skips.py lists these."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the NPU emulator needs Linux on x86"
    try:
        version = importlib.metadata.version("mindspore")
    except importlib.metadata.PackageNotFoundError:
        version = ""
    if version.split(".")[:2] != ["2", "10"]:
        return "the NPU emulator needs MindSpore 2.10"
    if not (shutil.which("gcc") and shutil.which("nm")):
        return "the NPU emulator needs gcc and nm"
    return None


def emulator_environment(
    chip,
    *,
    compute=True,
    log=None,
    cores=DEFAULT_CORES,
    cards=DEFAULT_CARDS,
    variables=None,
    imitates_ranks=False,
):
    """Build the emulator if necessary, and return the environment of a process that runs over it.

    The result includes this process's environment and `variables`. This empties the file `log`.
    If `imitates_ranks` is true, a collective does not wait for the other ranks, so one rank of a
    job can run while the others are idle.
    """
    card = CARDS[chip]
    home = build.cann_home()
    inherited = {**os.environ, **{name: str(value) for name, value in (variables or {}).items()}}
    if log:
        log = Path(log).resolve()
        clear_logs(log)

    def prepend(name, value):
        return os.pathsep.join(filter(None, [str(value), inherited.get(name)]))

    # With virtual memory management, MindSpore would map its memory with calls that are not here.
    allocator_options = filter(None, [inherited.get("MS_ALLOC_CONF"), "enable_vmm:False"])
    return {
        **inherited,
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "LD_LIBRARY_PATH": prepend("LD_LIBRARY_PATH", home / "lib64"),
        # LD_PRELOAD cannot hold a path with a space, so the loader finds this name in the path.
        "LD_PRELOAD": prepend("LD_PRELOAD", build.LIBRARY_NAME),
        "MS_ALLOC_CONF": ",".join(allocator_options),
        "PATH": prepend("PATH", Path(sys.executable).parent),  # msrun starts `python` by name.
        # CANN's packages come last, so that a test can put broken ones before them.
        "PYTHONPATH": os.pathsep.join(
            [prepend("PYTHONPATH", CHECKOUT), str(home / build.PYTHON_PACKAGES)]
        ),
        "NPU_EMULATOR_IMITATES_RANKS": "1" if imitates_ranks else "",
        "NPU_EMULATOR_CARDS": str(cards),
        "NPU_EMULATOR_CHECKOUT": str(CHECKOUT),
        "NPU_EMULATOR_CHIP": chip,
        "NPU_EMULATOR_COPY_LIMIT": "" if compute else str(no_compute.COPY_LIMIT_BYTES),
        "NPU_EMULATOR_CORES": str(cores),
        "NPU_EMULATOR_LOG": str(log or ""),
        "NPU_EMULATOR_MEMORY_BYTES": str(card.gigabytes << 30),
        "NPU_EMULATOR_PYTHON": sys.executable,
        "NPU_EMULATOR_SOC": card.soc_name,
    }


def resolve_command(command):
    """Make `python` mean this interpreter, and `mindseq` the package in this checkout."""
    program, *arguments = map(str, command)
    programs = {"python": [sys.executable], "mindseq": [sys.executable, "-m", "transformer"]}
    return [*programs.get(program, [program]), *arguments]


def on_ranks(ranks, *command):
    """Return the command that starts `command` on each of `ranks` ranks with msrun."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    msrun = ["python", "-m", "mindspore.parallel.cluster.run", "--join=True"]
    sizes = [f"--worker_num={ranks}", f"--local_worker_num={ranks}"]
    return [*msrun, *sizes, "--master_addr=127.0.0.1", f"--master_port={port}", *command]


def run_on_emulator(chip, *command, cwd=None, stdin="", timeout=600, **options):
    """Run `command` over the emulator, and return the finished process with its output as text.

    The command starts with "mindseq", "python" or any other program. The options are those of
    `emulator_environment`. MindSpore may leave files in `cwd`, so a test should pass its folder.
    """
    command = resolve_command(command)
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=emulator_environment(chip, **options),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout)
        except BaseException:
            _end_process_group(process)
            raise
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _end_process_group(process):
    """End the process and its children, because the ranks of msrun would outlive msrun.

    SIGTERM comes first, so that mindseq's launcher can end the ranks that it tracks.
    """
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(30)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
