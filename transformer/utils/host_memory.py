"""Find out how much of this machine's memory is still available."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files with the limit, the usage and the statistics, and the statistic
# that counts the cached files, which the system gives up when it needs memory.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)


def available_host_bytes() -> int:
    """Return the bytes that this process could still allocate, within any container's limit."""
    available = int(psutil.virtual_memory().available)
    for limit, usage, statistics, cache_key in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError):  # There is no cgroup, or the limit is "max".
            unused = int((_CGROUP / limit).read_text()) - int((_CGROUP / usage).read_text())
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            available = min(available, unused + int(counts.get(cache_key, 0)))
    return max(available, 0)
