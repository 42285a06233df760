"""Connect the ranks through MindSpore, and exchange Python values between them."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import communication

from transformer.distributed.all_reduce import AllReduceSum
from transformer.runtime.device import start_device

# Each rank sends this many bytes in one all-reduce. A fixed shape is compiled only once.
_BLOCK_BYTES = 4096


def init_communication(device: str, deterministic: bool) -> tuple[int, int]:
    """Start the device, connect to the other ranks, and return this rank and the number of ranks.

    If there are several ranks, put MindSpore in data parallel mode. In msrun's scheduler process,
    whose only task is to connect the ranks, this function exits instead of returning.
    """
    start_device(device, deterministic)
    if not communication.GlobalComm.INITED:
        communication.init()
    if os.environ["MS_ROLE"] == "MS_SCHED":
        sys.exit(0)  # MindSpore delays the exit until all ranks have disconnected.
    size = communication.get_group_size()
    if size > 1:
        ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.DATA_PARALLEL)
    return communication.get_rank(), size


class JsonAllGather:
    """Gather one JSON-serializable value from each rank, and return the list on every rank.

    A sum of floats is the only collective that every device supports. So each rank writes its
    bytes into its row of a matrix of zeros, and the ranks sum these matrices.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._sum_over_ranks = AllReduceSum()

    def __call__(self, value: Any) -> list[Any]:
        payload = np.frombuffer(json.dumps(value).encode(), np.uint8)
        blocks: list[np.ndarray] = []
        # JSON contains no zero byte, so all values are complete once every row ends with a zero.
        while not blocks or blocks[-1][:, -1].any():
            start = len(blocks) * _BLOCK_BYTES
            part = payload[start : start + _BLOCK_BYTES]
            rows = np.zeros((self._size, _BLOCK_BYTES), np.float32)
            rows[self._rank, : len(part)] = part
            blocks.append(self._sum_over_ranks(ms.Tensor(rows)).asnumpy().astype(np.uint8))
        return [json.loads(row.tobytes().rstrip(b"\0")) for row in np.concatenate(blocks, axis=1)]
