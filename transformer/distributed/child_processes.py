"""What every process needs that starts ranks. This module does not import MindSpore."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

from transformer.runtime import chips
from transformer.utils.errors import UserError

VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"
_PR_SET_PDEATHSIG = 1

# These timeouts are long, because each rank must wait for the slowest compile and validation. The
# parent process does not rely on them to detect a dead rank.
TIMEOUT_VARIABLES = {
    "HCCL_CONNECT_TIMEOUT": "7200",
    "HCCL_EXEC_TIMEOUT": "7200",
    "MS_CPU_COMM_OP_TIMEOUT": "7200",
}


def die_with_parent() -> None:
    """Make Linux kill this process when its parent exits, even if the parent gets SIGKILL."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # HCCL needs more than the usual 1,024 files.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def count_devices(kind: str, npus: list[int] | None = None) -> int:
    """Return the number of usable devices of `kind`, among `npus` if that list is given.

    A child process counts them, so that this process never occupies a device.
    """
    if kind == "ascend" and not chips.host_may_have_npu():
        return 0
    program = f"from transformer.runtime.device import device_count; print(device_count({kind!r}))"
    visible = {VISIBLE_NPUS: ",".join(map(str, npus))} if npus else {}
    process = subprocess.run(
        [sys.executable, "-c", program],
        env={**child_environment(), **visible},
        capture_output=True,
        text=True,
    )
    counts = re.findall(r"^[0-9]+$", process.stdout, re.MULTILINE)  # CANN may print other lines.
    if not counts:
        raise UserError(f"MindSpore failed to count the devices:\n{process.stderr[-2000:]}")
    return int(counts[-1])


def child_environment() -> dict[str, str]:
    """Return the environment variables for a child Python process.

    With them, the child imports this same copy of the package, and imports nothing from the working
    folder.
    """
    environment = {**os.environ, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    root = Path(__file__).resolve().parents[2]
    if root.name not in ("site-packages", "dist-packages"):
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(root), os.getenv("PYTHONPATH")])
        )
    return environment
