"""A job of several ranks, on MindSpore's collectives."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication

from transformer.distributed.all_reduce import AllReduceSum
from transformer.distributed.group import ProcessGroup
from transformer.runtime.device import start_device
from transformer.utils.errors import RunError, UserError

_BLOCK = 4096  # bytes a rank and round; one shape, so one compile
_BEAT_SECONDS = 5.0


class RankGroup(ProcessGroup):
    def __init__(self) -> None:
        self.rank, self.size = communication.get_rank(), communication.get_group_size()
        self._sum_over_ranks = AllReduceSum()

    @classmethod
    def join(cls, device: str, deterministic: bool) -> ProcessGroup:
        """In msrun's scheduler, which only brings the ranks together, this does not return."""
        start_device(device, deterministic)
        if not communication.GlobalComm.INITED:
            communication.init()
        if os.environ["MS_ROLE"] == "MS_SCHED":
            sys.exit(0)  # MindSpore holds the exit until the ranks have left
        if communication.get_group_size() == 1:
            return ProcessGroup()
        ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.DATA_PARALLEL)
        return cls()

    def gather(self, value: Any) -> list[Any]:
        # A float sum is the one collective that every device has. Each rank fills its own row.
        # JSON holds no zero byte, so zeros mark the end.
        own = np.frombuffer(json.dumps(value).encode(), np.uint8)
        blocks: list[np.ndarray] = []
        while not blocks or blocks[-1][:, -1].any():
            part = own[len(blocks) * _BLOCK :][:_BLOCK]
            rows = np.zeros((self.size, _BLOCK), np.float32)
            rows[self.rank, : len(part)] = part
            blocks.append(self._sum_over_ranks(ms.Tensor(rows)).asnumpy().astype(np.uint8))
        return [json.loads(row.tobytes().rstrip(b"\0")) for row in np.concatenate(blocks, axis=1)]

    def run_on_leader(self, work: Callable[[], Any]) -> Any:
        # The work goes on in a thread while the ranks keep meeting, so no collective times out.
        outcome: dict[str, Any] = {}
        worker = threading.Thread(target=_record, args=(work, outcome), daemon=True)
        if self.is_leader:
            worker.start()
        news = None
        while news is None:
            if self.is_leader:
                worker.join(_BEAT_SECONDS)
                if not worker.is_alive() and "crash" in outcome:
                    raise outcome["crash"]
            news = self.gather(outcome if self.is_leader and not worker.is_alive() else None)[0]
        if "error" in news:
            raise (UserError if news["is_users"] else RunError)(news["error"])
        return news["result"]


def _record(work: Callable[[], Any], outcome: dict[str, Any]) -> None:
    try:
        outcome["result"] = work()
    except (UserError, RunError) as error:
        outcome.update(error=str(error), is_users=isinstance(error, UserError))
    except BaseException as error:
        outcome["crash"] = error
