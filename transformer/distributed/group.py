"""The processes of one job, as the host sees them. No MindSpore unless there are several."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any


class ProcessGroup:
    """A job of one process. Every rank of a larger job must make the same calls in one order."""

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, by rank. Values are what JSON can hold."""
        return [value]

    def run_on_leader(self, work: Callable[[], Any]) -> Any:
        """Have rank 0 alone do `work`, however long it takes. All get its result or its error."""
        return work()


def join_group(device: str, deterministic: bool) -> ProcessGroup:
    """The job that `msrun` started this process in, or else a job of one."""
    if "MS_ROLE" not in os.environ:
        return ProcessGroup()
    from transformer.distributed.rank_group import RankGroup

    return RankGroup.join(device, deterministic)
