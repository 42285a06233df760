"""Process groups, through which the Python code of a job's ranks exchanges values.

This module imports MindSpore only in a process that `msrun` has started.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from transformer.utils.errors import RunError, UserError

_HEARTBEAT_SECONDS = 5.0


class ProcessGroup:
    """The ranks of a job. This base class is the group of a job that has a single process.

    In a job with several ranks, every rank must call the same methods in the same order.
    """

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, ordered by rank. The values must be JSON-serializable."""
        return [value]

    def run_on_leader(self, work: Callable[[], Any]) -> Any:
        """Call `work` on rank 0 only, and return its result or raise its error on every rank.

        The other ranks wait for rank 0 without a time limit.
        """
        return work()


class MultiProcessGroup(ProcessGroup):
    """The group of a job that has several ranks. `all_gather` implements `gather`."""

    def __init__(self, rank: int, size: int, all_gather: Callable[[Any], list[Any]]) -> None:
        self.rank = rank
        self.size = size
        self._all_gather = all_gather

    def gather(self, value: Any) -> list[Any]:
        return self._all_gather(value)

    def run_on_leader(self, work: Callable[[], Any]) -> Any:
        # Rank 0 does the work in a thread. Meanwhile, all ranks call `gather` every few seconds,
        # so that no rank waits in a single collective until it times out.
        outcome: dict[str, Any] = {}
        worker = threading.Thread(target=_record_outcome, args=(work, outcome), daemon=True)
        if self.is_leader:
            worker.start()
        leader_outcome = None
        while leader_outcome is None:
            is_done = False
            if self.is_leader:
                worker.join(_HEARTBEAT_SECONDS)
                is_done = not worker.is_alive()
            if is_done and "crash" in outcome:
                raise outcome["crash"]
            leader_outcome = self.gather(outcome if is_done else None)[0]
        if "error" in leader_outcome:
            error_class = UserError if leader_outcome["is_user_error"] else RunError
            raise error_class(leader_outcome["error"])
        return leader_outcome["result"]


def join_group(device: str, deterministic: bool) -> ProcessGroup:
    """Join the job in which `msrun` started this process, and return its process group.

    Without `msrun`, return a group of one process. In msrun's scheduler process, this function
    exits instead of returning.
    """
    if "MS_ROLE" not in os.environ:
        return ProcessGroup()
    from transformer.distributed.host_collectives import JsonAllGather, init_communication

    rank, size = init_communication(device, deterministic)
    if size == 1:
        return ProcessGroup()
    return MultiProcessGroup(rank, size, JsonAllGather(rank, size))


def _record_outcome(work: Callable[[], Any], outcome: dict[str, Any]) -> None:
    """Call `work`, and store its result or its exception in `outcome`."""
    try:
        outcome["result"] = work()
    except (UserError, RunError) as error:
        outcome.update(error=str(error), is_user_error=isinstance(error, UserError))
    except BaseException as error:
        outcome["crash"] = error
