"""Find out how much memory each rank has. This module does not import MindSpore."""

from __future__ import annotations

import collections
import contextlib
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from transformer.distributed.group import ProcessGroup
from transformer.runtime.chips import Chip

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The file with the limit, by the name of the controller. In cgroup v2, that name is empty.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


class Capacity(NamedTuple):
    """The bytes that one rank has."""

    memory: int
    with_swap: int


def rank_capacity(chip: Chip, card_bytes: int | None, group: ProcessGroup) -> Capacity | None:
    """Return the capacity of the rank that has the least, or None if it is not known.

    On a CPU, the ranks that one launcher has started share their machine. Call this on all ranks.
    """
    if not chip.is_cpu:
        smallest = min(group.gather(card_bytes or 0))
        return Capacity(smallest, smallest) if smallest else None
    launcher = f"{socket.gethostname()} {os.getppid()}"
    # Only Linux has a fixed amount of swap. Other systems add more when they need it.
    swap_bytes = psutil.swap_memory().total if psutil.LINUX else sys.maxsize
    hosts = group.gather((launcher, total_host_bytes(), swap_bytes))
    local_ranks = collections.Counter(name for name, _, _ in hosts)
    return min(
        Capacity(memory // local_ranks[name], (memory + swap) // local_ranks[name])
        for name, memory, swap in hosts
    )


def total_host_bytes() -> int:
    """Return this machine's memory, or the lowest limit of the cgroups around this process."""
    limits = [int(psutil.virtual_memory().total)]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        cgroup = Path(path.lstrip("/"))
        for folder in (cgroup, *cgroup.parents) if controller in _LIMIT_FILES else ():
            with contextlib.suppress(OSError, ValueError):  # The limit is missing, or is "max".
                file = _CGROUP_ROOT / controller / folder / _LIMIT_FILES[controller]
                limits.append(int(file.read_text()))
    return min(limits)
