"""Process groups, through which the Python code of a job's ranks exchanges values.

This module imports MindSpore only in a process that `msrun` has started.
"""

from __future__ import annotations

import contextlib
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
    is_leading = False  # True on rank 0 of several, while the others wait in `run_on_leader`.

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's `value`, ordered by rank. The values must be JSON-serializable."""
        return [value]

    def run_on_leader(self, work: Callable[[], Any]) -> Any:
        """Call `work` on rank 0 only, and return its result or raise its error on every rank.

        `work` runs on the calling thread and may use the device. The other ranks wait for rank 0
        without a time limit, and run a collective only if `work` uses `call_everywhere`.
        """
        return work()

    def offer(self, name: str, procedure: Callable[..., Any]) -> None:
        """Let rank 0 run `procedure` on all ranks with `call_everywhere`. Every rank calls this."""
        raise NotImplementedError

    def call_everywhere(self, name: str, *arguments: Any) -> Any:
        """Run an offered procedure on all ranks, and return the result of rank 0.

        Only the `work` of `run_on_leader` can call this, because only then do the other ranks
        wait for orders. The arguments must be JSON-serializable.
        """
        raise NotImplementedError


class MultiProcessGroup(ProcessGroup):
    """The group of a job that has several ranks. `all_gather` implements `gather`."""

    def __init__(
        self, rank: int, size: int, all_gather: Callable[[Any], list[Any]], link: LeaderLink
    ) -> None:
        self.rank = rank
        self.size = size
        self._all_gather = all_gather
        self._link = link
        self._procedures: dict[str, Callable[..., Any]] = {}
        self._procedure_failure: BaseException | None = None

    def gather(self, value: Any) -> list[Any]:
        return self._all_gather(value)

    def run_on_leader(self, work: Callable[[], Any]) -> Any:
        leader_outcome = self._lead(work) if self.is_leader else self._follow()
        if "error" in leader_outcome:
            error_class = UserError if leader_outcome["is_user_error"] else RunError
            raise error_class(leader_outcome["error"])
        return leader_outcome["result"]

    def offer(self, name: str, procedure: Callable[..., Any]) -> None:
        self._procedures[name] = procedure

    def call_everywhere(self, name: str, *arguments: Any) -> Any:
        assert self.is_leading
        self._raise_procedure_failure()
        self._link.release_ranks()
        self.gather({"call": name, "arguments": arguments})
        try:
            return self._procedures[name](*arguments)
        except (UserError, RunError):  # Every rank gets these, at the same place.
            raise
        except BaseException as error:
            self._procedure_failure = error
            raise

    def _raise_procedure_failure(self) -> None:
        """Raise the error of a procedure again, even if the caller has caught it.

        The other ranks may still wait in a collective of that procedure. Any other collective
        would then hang, or would mix its values with theirs.
        """
        if self._procedure_failure is not None:
            raise self._procedure_failure

    def _lead(self, work: Callable[[], Any]) -> Any:
        self.is_leading = True
        try:
            outcome = _outcome_of(work)
        finally:  # After an unexpected error, the timeout of the collective ends the wait.
            self.is_leading = False
            self._link.release_ranks()
        self._raise_procedure_failure()
        return self.gather(outcome)[0]

    def _follow(self) -> Any:
        """Run the procedures that rank 0 calls, until it sends the outcome of its work."""
        while True:
            self._link.wait_for_leader()
            message = self.gather(None)[0]
            if "call" not in message:
                return message
            with contextlib.suppress(UserError, RunError):  # Rank 0 gets the same error.
                self._procedures[message["call"]](*message["arguments"])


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
