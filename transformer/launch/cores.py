"""Give each rank its share of the host's cores.

msrun's `--bind_core` is not used, because it does nothing without cgroup v1 or without `taskset`.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

import psutil

from transformer.utils.errors import UserError

_CORES_FOLDER = Path("/sys/devices/system/cpu")


def cores_of_ranks(setting: str, ranks: int) -> list[list[int]]:
    """Return the cores of each local rank for a value of `--bind-cores`, after checking it."""
    allowed = os.sched_getaffinity(0)
    if setting == "auto":
        share = len(allowed) // ranks
        if not share:
            raise UserError(
                f"--bind-cores needs a core for each of {ranks} ranks, but this process may use "
                f"only {len(allowed)}. Leave out --bind-cores."
            )
        ordered = sorted(allowed, key=_position)
        return [sorted(ordered[rank * share : (rank + 1) * share]) for rank in range(ranks)]
    shares = [_parse_cores(text) for text in setting.split(":")]
    if len(shares) != ranks:
        raise UserError(
            f"--bind-cores has {len(shares)} list(s) of cores, but this machine runs {ranks} "
            "rank(s). Give one list for each rank, and put colons between the lists."
        )
    if forbidden := set().union(*shares) - allowed:
        raise UserError(
            f"--bind-cores names the core {min(forbidden)}, which this process may not use."
        )
    return shares


def bind(process: psutil.Process, cores: list[int]) -> None:
    """Bind every thread of `process` to `cores`. Threads that start later inherit the binding."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):  # It may have exited.
        os.sched_setaffinity(process.pid, cores)
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def _parse_cores(text: str) -> list[int]:
    """Parse a list of cores such as `0-11,48-59`."""
    cores: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UserError(
                f"--bind-cores should be auto, or lists such as 0-23:24-47, but it has {part!r}."
            )
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(cores)


def _position(core: int) -> tuple[int, int, int]:
    """Return a key that sorts cores by NUMA node, and keeps the threads of one core together."""
    folder = _CORES_FOLDER / f"cpu{core}"
    node = min((int(path.name[4:]) for path in folder.glob("node[0-9]*")), default=0)
    try:
        siblings = (folder / "topology/thread_siblings_list").read_text()
        return node, int(re.split("[,-]", siblings)[0]), core
    except (OSError, ValueError):
        return node, core, core
