"""Process groups, through which the Python code of a job's ranks exchanges values.

This module imports MindSpore only in a process that `msrun` has started.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from transformer.distributed.leader_link import LeaderLink, link_ranks
from transformer.utils.errors import RunError, UserError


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

        `work` runs on the calling thread and may use the device. No collective runs meanwhile, and
        the other ranks wait for rank 0 without a time limit.
        """
        return work()


class MultiProcessGroup(ProcessGroup):
    """The group of a job that has several ranks. `all_gather` implements `gather`."""

    def __init__(
        self, rank: int, size: int, all_gather: Callable[[Any], list[Any]], link: LeaderLink
    ) -> None:
        self.rank = rank
        self.size = size
        self._all_gather = all_gather
        self._link = link

    def gather(self, value: Any) -> list[Any]:
        return self._all_gather(value)

    def run_on_leader(self, work: Callable[[], Any]) -> Any:
        outcome = None
        if self.is_leader:
            try:
                outcome = _outcome_of(work)
            finally:  # After an unexpected error, the timeout of the collective ends the wait.
                self._link.release_ranks()
        else:
            self._link.wait_for_leader()
        leader_outcome = self.gather(outcome)[0]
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
    from transformer.distributed.host_collectives import init_communication

    rank, size = init_communication(device, deterministic)
    return ProcessGroup() if size == 1 else _connect_group(rank, size)


@functools.cache  # A process that trains several times connects to rank 0 only once.
def _connect_group(rank: int, size: int) -> ProcessGroup:
    from transformer.distributed.host_collectives import JsonAllGather

    all_gather = JsonAllGather(rank, size)
    link = link_ranks(rank, size, all_gather, os.environ["MS_SCHED_HOST"])
    return MultiProcessGroup(rank, size, all_gather, link)


def _outcome_of(work: Callable[[], Any]) -> dict[str, Any]:
    """Call `work`, and return its result or its expected error in a form that JSON can hold."""
    try:
        return {"result": work()}
    except (UserError, RunError) as error:
        return {"error": str(error), "is_user_error": isinstance(error, UserError)}
